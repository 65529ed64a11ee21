"""The protocols: each parses a request for the front end and formats its events. Nothing here imports Ray or torch."""
