"""Failover: resuming a request on another replica, the limits on retries, and the quarantine of fatal requests."""

import dataclasses
import hashlib
from array import array

from vl_engine.protocol.request import Report, Request, Update
from vl_serve.fleet.replica.messages import EngineLost

MAX_DRAINS = 8  # a request meets this many only if replicas leave as fast as they come
MAX_REJECTIONS = 20  # a dying replica rejects requests only until its next report; more means a broken network
QUARANTINE_S = 300.0
MAX_QUARANTINED = 1024


class StreamProgress:
    """The tokens that each choice has delivered so far, from which another replica can resume the request."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._open = {choice.index: list(choice.output_ids) for choice in request.choices}
        self._first: dict[int, tuple[Report, float]] = {}  # each choice's first report, and when it came
        self._resumed: set[int] = set()

    @property
    def finished(self) -> bool:
        return not self._open

    def add(self, update: Update, now: float) -> None:
        """Records an update. After a failover it rewrites the report, so that usage and timings are one request's."""
        self._open[update.index] += update.token_ids
        if update.finish_reason:
            del self._open[update.index]
        if update.report is None:
            return
        first, began = self._first.setdefault(update.index, (update.report, now))
        if update.index in self._resumed:
            timings = dataclasses.replace(first.timings, generation=now - began)
            update.report = dataclasses.replace(first, timings=timings) if update.finish_reason else None

    def remainder(self) -> Request:
        """The request that generates exactly the tokens that have not been delivered."""
        self._resumed = set(self._first)
        choices = (
            dataclasses.replace(choice, output_ids=tuple(self._open[choice.index]))
            for choice in self._request.choices
            if choice.index in self._open
        )
        return dataclasses.replace(self._request, choices=tuple(choices))


@dataclasses.dataclass
class RetryBudget:
    """Counts one request's failed attempts, and decides whether it gets another."""

    deaths: int = 0  # a replica died while it ran the request
    drains: int = 0  # a replica was shut down, hung, or was killed by another request, while it ran the request
    rejections: int = 0  # an attempt failed before it reached an engine, so the request cannot have been the cause
    isolated: bool = False  # the last engine died before giving it a token, so its retry starts by itself
    crashed_engine: bool = False  # the next engine died during that isolated retry

    def add_rejection(self) -> None:
        self.rejections += 1

    def add_loss(self, drained: bool, progressed: bool, lost: EngineLost | None = None) -> None:
        """Counts the loss of a replica that had accepted the request. `progressed`: it gave at least one token."""
        cause = lost.cause if lost else None
        if drained or cause == "another request":
            self.drains += 1
        else:
            self.deaths += 1
        self.isolated = not progressed and (self.isolated or (lost is not None and cause is None))
        self.crashed_engine = cause == "this request"

    def allow_retry(self, max_failovers: int) -> bool:
        within = self.deaths <= max_failovers and self.drains <= MAX_DRAINS and self.rejections <= MAX_REJECTIONS
        return within and not self.crashed_engine


class Quarantine:
    """Requests that seem to kill engines. Clients retry a 5xx by themselves, and each retry would kill two more."""

    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}  # soonest first

    def add(self, request: Request, now: float) -> None:
        key = _content_hash(request)
        self._until.pop(key, None)
        self._until[key] = now + QUARANTINE_S

    def holds(self, request: Request, now: float) -> bool:
        while self._until and (next(iter(self._until.values())) <= now or len(self._until) > MAX_QUARANTINED):
            del self._until[next(iter(self._until))]
        return bool(self._until) and _content_hash(request) in self._until


def _content_hash(request: Request) -> bytes:
    prompt = request.prompt
    rest = repr((prompt.page_salt, [media.key for media in prompt.media], request.params))
    return hashlib.sha256(array("I", prompt.token_ids).tobytes() + rest.encode()).digest()
