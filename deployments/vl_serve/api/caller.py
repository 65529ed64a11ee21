"""The sender of a request, as the service knows it once its key is checked."""

from typing import NamedTuple

from vl_serve.fleet.tenants import Tenant


class Caller(NamedTuple):
    """Who sent a request."""

    tenant: Tenant = Tenant()
    cache_scope: str = ""  # requests of different scopes share no cache entry
