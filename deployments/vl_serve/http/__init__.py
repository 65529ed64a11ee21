"""The HTTP server: routes, keys, bodies, streaming and TLS. Start reading at `routes.py`."""
