"""The ingress's queue: the order in which requests get a replica, and the bookings that they hold meanwhile."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from vl_engine.protocol.request import AGEING_S, SchedulingClass
from vl_serve.fleet.admission import QueueState
from vl_serve.fleet.fairness import share_ahead
from vl_serve.fleet.interfaces import Clock
from vl_serve.fleet.replica import cost
from vl_serve.fleet.replica.cost import RequestProfile, WorkByClass
from vl_serve.fleet.state import FleetState
from vl_serve.fleet.table import HOLD_S, Booking
from vl_serve.telemetry.metrics import IngressMetrics

POLL_S = 0.02  # how often the first in a queue looks for room, while every replica has seconds of backlog
_LEAD_S = HOLD_S  # how much more than the least served a tenant may have had, and still pass a backlog of others
# For each replica. A burst of small requests, all sent at once, would not be accepted before their timeout.
_MOST_IN_TRANSIT = 64
_HEADS_TRIED = 8  # bounds a poll's work when there are many classes


@dataclass(slots=True, eq=False)
class _QueueEntry:
    profile: RequestProfile
    service_s: float  # see cost.service_s
    added_at: float
    avoid: set[str]  # replicas that have failed this request
    resumed: bool  # it has lost a replica, and has had its wait already
    booking: Booking | None = None  # the latest, which may have been released
    chosen: "asyncio.Future[str | None] | None" = None  # while it is queued


class RequestQueue:
    """Holds each attempt until a replica accepts it. Every booking is made and released here.

    An attempt is added, booked, released when a replica accepts it, and removed. It may be removed at any point. It
    may be booked several times, even after acceptance, since Serve resends a request whose replica dies at once.

    The most urgent level goes first; within it, the tenant that has been given the fewest seconds of work; and within
    a tenant, the lowest priority and then the oldest.
    """

    def __init__(self, fleet: FleetState, metrics: IngressMetrics, clock: Clock) -> None:
        self._fleet, self._table, self._metrics, self._clock = fleet, fleet.table, metrics, clock
        self._entries: dict[int, _QueueEntry] = {}  # by attempt id
        self._waiting: dict[int, _QueueEntry] = {}  # those that no replica has accepted, oldest first
        self._in_transit: set[_QueueEntry] = set()  # those of them that are booked
        self._queues: dict[SchedulingClass | None, dict[_QueueEntry, None]] = {}  # None: the resumed of every class
        self._served_s: dict[str, float] = defaultdict(float)  # by tenant
        self._last_served_s = 0.0  # the most that a tenant had been served when it got a turn
        self._poll: asyncio.TimerHandle | None = None

    def add(self, attempt_id: int, profile: RequestProfile, avoid: Collection[str], resumed: bool = False) -> None:
        entry = _QueueEntry(profile, self.service_s(profile), self._clock.monotonic(), set(avoid), resumed)
        self._entries[attempt_id] = self._waiting[attempt_id] = entry
        self._update_metrics(entry.service_s)

    async def book(self, attempt_id: int) -> str | None:
        """Waits for the attempt's turn and for a replica with room, and books it. None if the attempt was removed."""
        entry = self._entries.get(attempt_id)
        if entry is None:
            return None
        if entry.booking:  # the request could not be delivered there
            self._unbook(entry)
            entry.avoid.add(entry.booking.replica)
        if entry.chosen is None:
            entry.chosen = asyncio.get_running_loop().create_future()
            if self._queue_of(entry) not in self._queues:
                self._open_queue(entry.profile.scheduling)
            self._queues.setdefault(self._queue_of(entry), {})[entry] = None
        chosen = entry.chosen
        self._dispatch()
        return await asyncio.shield(chosen)

    def release(self, attempt_id: int) -> None:
        """Ends the attempt's wait and its booking. Once a replica has accepted it, that replica's load counts it."""
        entry = self._entries[attempt_id]
        if self._waiting.pop(attempt_id, None):
            self._update_metrics(-entry.service_s)
        self._unbook(entry)
        self._dequeue(entry, None)

    def remove(self, attempt_id: int) -> set[str]:
        """Forgets an attempt. Returns the replicas given to `add`, and those booked that did not accept it."""
        entry = self._entries[attempt_id]
        if entry.booking and attempt_id in self._waiting:
            entry.avoid.add(entry.booking.replica)
        self.release(attempt_id)
        del self._entries[attempt_id]
        return entry.avoid

    def service_s(self, profile: RequestProfile) -> float:
        load = self._table.latest_load
        return cost.service_s(load, profile, cost.prefill_s(load, profile.tokens, profile.patches))

    def state(self, own: SchedulingClass, service_s: float) -> QueueState:
        """The attempts that have no booking yet, as a new request finds them. The others are in the replicas' loads."""
        held = [entry for entry in self._waiting.values() if not entry.booking]
        first = next((entry for entry in held if entry.profile.scheduling == own), None)
        # Time spent waiting for the first replica to start says nothing of how fast the queue moves.
        oldest_s = self._clock.monotonic() - max(first.added_at, self._fleet.serving_since) if first else 0.0
        ahead = share_ahead(own, self._work(self._waiting.values()), service_s)
        work_s, tokens = sum(entry.service_s for entry in held), sum(entry.profile.tokens for entry in held)
        own_prompts = [entry.profile.tokens for entry in held if entry.profile.scheduling.tenant == own.tenant]
        return QueueState(len(held), work_s, oldest_s, ahead, len(own_prompts), tokens, sum(own_prompts))

    def _dispatch(self) -> None:
        """Books all that can go now, and looks again soon if any is left."""
        while self._queues and len(self._in_transit) < _MOST_IN_TRANSIT * len(self._table) and self._book_next():
            pass
        if self._queues and not self._poll:
            self._poll = asyncio.get_running_loop().call_later(POLL_S, self._on_poll)

    def _on_poll(self) -> None:
        self._poll = None
        self._dispatch()

    def _book_next(self) -> bool:
        if None in self._queues:
            return self._try_to_book(next(iter(self._queues[None])), ahead=0.0)
        heads = sorted(self._heads(), key=self._turn)
        if self._try_to_book(heads[0], ahead=1.0):
            return True
        work = self._work([entry for entry in self._waiting.values() if entry.booking])
        return self._book_by_share_ahead(heads, work) or self._book_aged(heads, work)

    def _book_by_share_ahead(self, heads: list[_QueueEntry], work: WorkByClass) -> bool:
        """Every replica is busy, but a request is held only by the part of the backlog that would run before it."""
        level, least_s, _ = self._turn(heads[0])
        for head in heads[:_HEADS_TRIED]:
            if self._turn(head)[:2] <= (level, least_s + _LEAD_S):
                ahead = share_ahead(head.profile.scheduling, work, head.service_s)
                if ahead < 1 and self._try_to_book(head, ahead):
                    return True
        return False

    def _book_aged(self, heads: list[_QueueEntry], work: WorkByClass) -> bool:
        """A request that has waited long enough is held only by the backlog of its own class."""
        oldest = min(heads, key=lambda entry: entry.added_at)
        if not work or self._clock.monotonic() - oldest.added_at < AGEING_S:
            return False
        return self._try_to_book(oldest, work.get(oldest.profile.scheduling, 0.0) / sum(work.values()))

    def _heads(self) -> list[_QueueEntry]:
        return [next(iter(queue)) for scheduling, queue in self._queues.items() if scheduling]

    def _open_queue(self, scheduling: SchedulingClass) -> None:
        """A tenant that had nothing waiting counts as served like its rivals, so that it saves nothing up."""
        rivals = [self._served_s[other.tenant] for other in self._queues if other and other.level == scheduling.level]
        floor_s = min(rivals, default=self._last_served_s)
        self._served_s[scheduling.tenant] = max(self._served_s[scheduling.tenant], floor_s)

    def _try_to_book(self, entry: _QueueEntry, ahead: float) -> bool:
        booking = self._table.choose(entry.profile, self._clock.time(), entry.avoid, ahead)
        if booking:
            entry.booking, tenant = booking, entry.profile.scheduling.tenant
            service_s = cost.service_s(self._table.latest_load, entry.profile, booking.prefill_s)
            self._last_served_s = max(self._last_served_s, self._served_s[tenant])
            self._served_s[tenant] += service_s
            self._in_transit.add(entry)
            self._dequeue(entry, booking.replica)
        return booking is not None

    def _unbook(self, entry: _QueueEntry) -> None:
        self._in_transit.discard(entry)
        if entry.booking:
            self._table.release(entry.booking)

    def _turn(self, entry: _QueueEntry) -> tuple[int, float, int]:
        scheduling = entry.profile.scheduling
        return scheduling.level, self._served_s[scheduling.tenant], scheduling.priority

    def _work(self, entries: Collection[_QueueEntry]) -> WorkByClass:
        """What waits at the replicas, and these entries."""
        work = self._fleet.waiting_work()
        for entry in entries:
            work[entry.profile.scheduling] = work.get(entry.profile.scheduling, 0.0) + entry.service_s
        return work

    def _queue_of(self, entry: _QueueEntry) -> SchedulingClass | None:
        return None if entry.resumed else entry.profile.scheduling

    def _dequeue(self, entry: _QueueEntry, replica: str | None) -> None:
        if entry.chosen:
            entry.chosen.set_result(replica)
            entry.chosen, queue = None, self._queue_of(entry)
            del self._queues[queue][entry]
            if not self._queues[queue]:
                del self._queues[queue]

    def _update_metrics(self, change_s: float) -> None:
        self._metrics.held_requests = len(self._waiting)
        self._metrics.held_s = self._metrics.held_s + change_s if self._waiting else 0.0
