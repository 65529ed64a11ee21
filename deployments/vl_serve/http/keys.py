"""API keys, and the tenant that each belongs to. Only their digests are kept."""

import dataclasses
import hashlib
import hmac
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from vl_engine.config.declaration import Parser, integer, switch
from vl_engine.errors import StartupError
from vl_serve.api.caller import Caller
from vl_serve.api.errors import ApiError
from vl_serve.fleet.settings import FleetSettings
from vl_serve.fleet.tenants import Tenant

# vLLM's variable counts too, or a server that was moved over from vLLM would start with no key.
KEY_VARIABLES = ("VL_SERVE_API_KEY", "VLLM_API_KEY")
NAMED_KEYS_VARIABLE = "VL_SERVE_API_KEYS"
ADMIN_KEY_VARIABLE = "VL_SERVE_ADMIN_KEY"
METRICS_KEY_VARIABLE = "VL_SERVE_METRICS_KEY"
UNREAD_KEYS = (
    "The environment of `serve run` could not be read, as after --non-blocking, so an API key in it is not used. "
    f"Run it without --non-blocking and as Ray's user, or set {KEY_VARIABLES[0]} for `ray start`. "
    "To serve without a key, set allow_unauthenticated."
)


def keys_in_environment(environment: Mapping[str, str] = os.environ) -> list[str]:
    for variable in KEY_VARIABLES:
        if variable in environment:
            if keys := _split(environment[variable]):
                return keys
            raise StartupError(f"The API key is empty. Give one, or leave out --api-key and unset {variable}.")
    return []


class ApiKeys:
    """The keys that a server accepts. With none, `KeylessPolicy` says whom it answers.

    A key with no tenant is one of its own, named by its position: key-1, key-2. The first such key is the operator's,
    and may read the metrics. The `admin` keys open the routes that change the fleet, and only those.
    The `metrics` keys open /metrics alone.
    `unread` says that there are no keys, but that the operator may have given some which could not be read.
    """

    def __init__(
        self,
        keys: Iterable[str | tuple[str, Tenant]] = (),
        admin: Iterable[str] = (),
        metrics: Iterable[str] = (),
        unread: bool = False,
    ) -> None:
        self.unread = unread
        self._tenants: dict[bytes, Tenant] = {}  # by the key's digest
        plain_tenants = itertools.chain([Tenant(metrics=True)], itertools.repeat(Tenant()))
        for position, each in enumerate(keys, 1):
            key, tenant = (each, next(plain_tenants)) if isinstance(each, str) else each
            tenant = dataclasses.replace(tenant, name=tenant.name or f"key-{position}")
            if any(other.name == tenant.name and other != tenant for other in self._tenants.values()):
                raise StartupError(f"The API keys named {tenant.name!r} share their limits, so give them equal ones.")
            self._tenants.setdefault(_digest(key), tenant)
        self._admin, self._metrics = set(map(_digest, admin)), set(map(_digest, metrics))
        self._check_kinds_differ()

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "ApiKeys":
        named = environment.get(NAMED_KEYS_VARIABLE)
        admin, metrics = (_split(environment.get(name, "")) for name in (ADMIN_KEY_VARIABLE, METRICS_KEY_VARIABLE))
        return cls([*(() if named is None else _named_keys(named)), *keys_in_environment(environment)], admin, metrics)

    def or_else(self, other: "ApiKeys") -> "ApiKeys":
        """These keys, with the other's API keys if there are none here, and likewise its admin and metrics keys."""
        keys = ApiKeys()
        keys._tenants, keys._admin = self._tenants or other._tenants, self._admin or other._admin
        keys._metrics = self._metrics or other._metrics
        keys.unread = not keys and (self.unread or other.unread)
        keys._check_kinds_differ()
        return keys

    def replace_with(self, other: "ApiKeys") -> None:
        self._tenants, self._admin, self._metrics = other._tenants, other._admin, other._metrics
        self.unread = other.unread

    def check_enough_for(self, fleet: FleetSettings) -> None:
        """Raises StartupError if the settings need a key that is not here."""
        if fleet.allowed_lora_sources and not self._admin:
            raise StartupError(
                f"allowed_lora_sources lets callers change the fleet, so set a key in {ADMIN_KEY_VARIABLE}."
            )

    def __len__(self) -> int:
        return len(self._tenants)

    @property
    def limited_tenants(self) -> set[Tenant]:
        return {tenant for tenant in self._tenants.values() if tenant.limited}

    def caller(self, authorization: str) -> Caller:
        """The owner of the key in this header, or a 401."""
        if not self._tenants:
            return Caller()
        offered = _offered(authorization)
        matches = [tenant for digest, tenant in self._tenants.items() if hmac.compare_digest(offered, digest)]
        if not matches:
            raise _unauthorized("a valid API key")
        return Caller(matches[0], offered.hex())

    def check_admin(self, authorization: str) -> None:
        """Raises a 403 for an API key, and a 401 for any other that is not an admin's."""
        offered = _offered(authorization)
        if _is_among(offered, self._admin):
            return
        if _is_among(offered, self._tenants):
            raise ApiError(403, f"This route needs the admin key ({ADMIN_KEY_VARIABLE}).", code="admin_key_required")
        raise _unauthorized(f"the admin key ({ADMIN_KEY_VARIABLE})")

    def accepts_metrics_key(self, authorization: str) -> bool:
        """Whether the header holds a metrics key. Raises a 401 if it does not, and no other key opens /metrics."""
        accepted = _is_among(_offered(authorization), self._metrics)
        if not accepted and self._metrics and not self._tenants:
            raise _unauthorized(f"the metrics key ({METRICS_KEY_VARIABLE})")
        return accepted

    def _check_kinds_differ(self) -> None:
        if self._admin & self._tenants.keys():
            raise StartupError(f"{ADMIN_KEY_VARIABLE} must differ from every API key.")
        if self._metrics & (self._admin | self._tenants.keys()):
            raise StartupError(f"{METRICS_KEY_VARIABLE} must differ from every API key and admin key.")


def _split(keys: str) -> list[str]:
    """Commas or white space separate keys."""
    return keys.replace(",", " ").split()


def _digest(key: str) -> bytes:
    return hashlib.sha256(os.fsencode(key)).digest()


def _is_among(offered: bytes, digests: Iterable[bytes]) -> bool:
    return any(hmac.compare_digest(offered, digest) for digest in digests)


def authorization_of(headers: Mapping[str, str]) -> str:
    """Anthropic's clients send their key in a header of its own."""
    authorization = headers.get("authorization", "")
    return f"Bearer {headers['x-api-key']}" if "x-api-key" in headers and not _offered(authorization) else authorization


def _offered(authorization: str) -> bytes:
    """The digest of a header's bearer key. It is empty for another scheme."""
    scheme, _, key = authorization.strip().partition(" ")
    return hashlib.sha256(key.strip().encode("latin-1")).digest() if scheme.lower() == "bearer" else b""


def check_metrics_access(caller: Caller) -> None:
    if caller.tenant.name and not caller.tenant.metrics:
        message = (
            f"The metrics show every key's usage, so they need the key in {METRICS_KEY_VARIABLE}, the first key of "
            f"{KEY_VARIABLES[0]}, or one with `metrics: true` in {NAMED_KEYS_VARIABLE}."
        )
        raise ApiError(403, message, code="metrics_key_required")


def _unauthorized(key: str) -> ApiError:
    message = f"Send {key} in the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
    return ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


def _name(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w .@-]{1,64}", value):
        raise ValueError("must be up to 64 letters, digits, spaces or the signs . @ - _")
    return value


def _priority(value: Any) -> int:
    if not isinstance(value, str) or not re.fullmatch(r"[-+]?[0-9]{1,18}", value):
        raise ValueError("must be a whole number")
    return int(value)


_FIELDS: dict[str, Parser] = {
    "name": _name,
    "priority": _priority,
    "max_concurrent_requests": integer(),
    "tokens_per_minute": integer(),
    "metrics": switch,
}
_NULLS = ("", "~", "null")


def _named_keys(text: str) -> list[tuple[str, Tenant]]:
    """Reads a YAML or JSON list. No message quotes the text, any part of which may be a key."""
    form = f"{NAMED_KEYS_VARIABLE} must be a YAML or JSON list of objects with `key` and any of: {', '.join(_FIELDS)}."
    try:
        entries = yaml.load(text, yaml.BaseLoader)  # it leaves every value as text, so a key of digits stays as typed
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise StartupError(f"{form} It cannot be parsed{f' at line {mark.line + 1}' if mark else ''}.") from None
    if not entries or not isinstance(entries, list):
        raise StartupError(f"{form} Plain keys go in {KEY_VARIABLES[0]}.")
    keys: dict[str, Tenant] = {}
    for position, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not isinstance(key := entry.pop("key", None), str) or key.strip() in _NULLS:
            raise StartupError(f"{form} Entry {position} has no key.")
        if entry.keys() - _FIELDS.keys():
            raise StartupError(f"{form} Entry {position} has another field.")
        if key.strip() in keys or entry.get("name") == key:
            raise StartupError(f"In {NAMED_KEYS_VARIABLE}, entry {position} repeats a key, as its key or as its name.")
        values: dict[str, Any] = {}
        for field, value in entry.items():
            try:
                values |= {} if value in _NULLS else {field: _FIELDS[field](value)}
            except ValueError as error:
                raise StartupError(f"In {NAMED_KEYS_VARIABLE}, {field} of entry {position} {error}.") from None
        keys[key.strip()] = Tenant(**values)
    return list(keys.items())
