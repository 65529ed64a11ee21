"""Whom a server without API keys answers: programs on its own machine, and no other site's pages in a browser there."""

import ipaddress
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import Scope

from vl_serve.api.errors import ApiError
from vl_serve.http.keys import KEY_VARIABLES

# No site can make these its own, as it can a public name by pointing that at 127.0.0.1.
_LOCAL_NAMES = ("localhost", "0.0.0.0", "::", "host.docker.internal")
_HOW_TO_OPEN = (
    f"To serve others, start it with {KEY_VARIABLES[0]} set, and send that key as 'Authorization: Bearer KEY'. "
    "If a gateway checks its callers, set allow_unauthenticated instead."
)


@dataclass(frozen=True)
class KeylessPolicy:
    """`open` says that the operator has chosen to serve other machines without a key."""

    open: bool = False
    allowed_origins: Collection[str] = ()

    def check(self, scope: Scope) -> None:
        """Raises a 403 for a request that a server without keys does not answer."""
        headers = Headers(scope=scope)
        if not self.open and not _is_from_this_machine(scope, headers):
            message = f"This server has no API key, so it answers only its own machine, at 127.0.0.1. {_HOW_TO_OPEN}"
            raise ApiError(403, message, code="loopback_only")
        if not self.open and not all(map(_is_local_host, headers.getlist("host"))):
            message = f"This server has no API key, so the Host header must be localhost or 127.0.0.1. {_HOW_TO_OPEN}"
            raise ApiError(403, message, code="host_not_allowed")
        if not all(self._allows_page(origin, headers) for origin in headers.getlist("origin")):
            message = "This server has no API key, so it answers no page of another origin. List it in allowed_origins."
            raise ApiError(403, message, code="origin_not_allowed")

    def _allows_page(self, origin: str, headers: Headers) -> bool:
        if origin in self.allowed_origins or "*" in self.allowed_origins:
            return True
        # A proxy may have rewritten Host. Another origin's page can set neither of the other two headers.
        own_hosts = [host.lower() for name in ("host", "x-forwarded-host") for host in headers.getlist(name)]
        return origin.partition("://")[2].lower() in own_hosts or headers.get("sec-fetch-site") == "same-origin"


def is_loopback(address: str) -> bool:
    """False for a name, and for anything else that is no IP address."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _is_from_this_machine(scope: Scope, headers: Headers) -> bool:
    """A forwarding header can only count against a request: a proxy on this machine is passing on another's.

    Serve's proxy may replace `client` by what such a header claims, so the connection's own end is checked too.
    """
    ends = [(scope.get(end) or [""])[0] for end in ("client", "server")]
    claimed = [each for name in ("x-forwarded-for", "x-real-ip") for each in ",".join(headers.getlist(name)).split(",")]
    for pair in ";".join(headers.getlist("forwarded")).replace(",", ";").split(";"):
        name, _, value = pair.strip().partition("=")
        if name.lower() == "for":
            claimed.append(value.strip('"'))
    return all(map(is_loopback, [*ends, *(_without_port(each.strip()) for each in claimed if each.strip())]))


def _is_local_host(host: str) -> bool:
    name = _without_port(host).lower().removesuffix(".")
    return is_loopback(name) or name in _LOCAL_NAMES or name.endswith(".localhost")


def _without_port(authority: str) -> str:
    if authority.startswith("["):
        return authority[1:].partition("]")[0]
    return authority.partition(":")[0] if authority.count(":") == 1 else authority
