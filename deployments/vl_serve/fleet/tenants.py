"""Tenants: the names under which API keys share the fleet, and the limits that an operator sets on each."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vl_serve.fleet.backend import OverloadedError
from vl_serve.fleet.interfaces import Clock
from vl_serve.telemetry.metrics import IngressMetrics


@dataclass(frozen=True)
class Tenant:
    """All the keys with one name. On a server without keys there is one tenant, with no name."""

    name: str = ""
    priority: int = 0
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None  # of prompts and answers together
    metrics: bool = False  # it may read `/metrics`, which shows every tenant's usage

    @property
    def limited(self) -> bool:
        return bool(self.max_concurrent_requests or self.tokens_per_minute)


class RateLimitError(OverloadedError):
    """A key is past one of its own limits: a 429."""

    code = "rate_limit_exceeded"


class TenantLimiter:
    """Holds each tenant to its limits, from the usage that this ingress counts and that the others last reported."""

    def __init__(self, metrics: IngressMetrics, clock: Clock = time) -> None:
        self._own, self._clock = metrics, clock
        self._peers: dict[str, IngressMetrics] = {}
        self._peer_tokens: dict[str, int] = {}  # by tenant: what other ingresses have charged, the departed included
        self._buckets: dict[str, tuple[float, float, int]] = {}  # tokens left, when, and the total charged by then

    def set_peers(self, ingresses: Sequence[IngressMetrics], tenants: Iterable[Tenant]) -> None:
        """Takes the metrics of every ingress that answered, and charges `tenants` now for what they used there."""
        peers = {metrics.name: metrics for metrics in ingresses if metrics.name != self._own.name}
        for name in peers.keys() & self._peers.keys():
            for key_name, usage in peers[name].keys.items():
                before = self._peers[name].keys[key_name].charged_tokens
                self._peer_tokens[key_name] = self._peer_tokens.get(key_name, 0) + usage.charged_tokens - before
        self._peers = peers
        for tenant in tenants:
            if tenant.tokens_per_minute:
                self._update_bucket(tenant.name, tenant.tokens_per_minute)

    @contextlib.contextmanager
    def open_request(self, tenant: Tenant) -> Iterator[None]:
        """Counts a request while it is open. Raises RateLimitError if the tenant may not open another."""
        usage = self._own.keys[tenant.name]
        if limit := tenant.max_concurrent_requests:
            elsewhere = sum(peer.keys[tenant.name].open_requests for peer in self._peers.values())
            if usage.open_requests + elsewhere >= limit:
                raise RateLimitError(1, f"This API key may have {limit} requests open (max_concurrent_requests).")
        self.check_tokens(tenant)
        usage.open_requests += 1
        try:
            yield
        finally:
            usage.open_requests -= 1

    def check_tokens(self, tenant: Tenant) -> None:
        """A token bucket that holds one minute's worth. A request may overdraw it, and the next ones then wait."""
        if (limit := tenant.tokens_per_minute) and (left := self._update_bucket(tenant.name, limit)) <= 0:
            reason = f"This API key may use {limit} tokens a minute (tokens_per_minute)."
            raise RateLimitError(math.floor(-left * 60 / limit) + 1, reason)

    def _update_bucket(self, name: str, limit: int) -> float:
        """Refills it, takes out what has been charged since the last call, and returns the tokens left."""
        now = self._clock.monotonic()
        charged = self._own.keys[name].charged_tokens + self._peer_tokens.get(name, 0)
        left, since, charged_before = self._buckets.get(name, (limit, now, 0))
        left = min(left + (now - since) * limit / 60 - (charged - charged_before), limit)
        self._buckets[name] = left, now, charged
        return left
