"""Takes replicas that have died or stopped answering out of an ingress's routing, and puts back those that recover."""

import asyncio
import math

from vl_serve.fleet.interfaces import Clock
from vl_serve.fleet.state import FleetState

SUSPENSION_S = 15.0  # a replica that did not answer gets no request for this long, unless it answers sooner
_RECENT_S = 10.0


class ReplicaHealth:
    def __init__(self, fleet: FleetState, clock: Clock) -> None:
        self._fleet, self._clock = fleet, clock
        self._suspensions: dict[str, asyncio.TimerHandle] = {}  # by replica
        self._lost_at = -math.inf

    @property
    def recently_lost_a_replica(self) -> bool:
        """Whether one has just gone while Serve still listed it, which a planned shutdown never does."""
        return self._clock.monotonic() - self._lost_at < _RECENT_S

    def is_suspended(self, replica: str | None) -> bool:
        return replica in self._suspensions

    def note_loss(self, replica: str) -> None:
        if replica in self._fleet.listed:
            self._lost_at = self._clock.monotonic()

    def mark_dead(self, replica: str) -> None:
        self.note_loss(replica)
        self._fleet.mark_dead(replica)

    def suspend(self, replica: str) -> None:
        if earlier := self._suspensions.get(replica):
            earlier.cancel()
        self._suspensions[replica] = asyncio.get_running_loop().call_later(SUSPENSION_S, self.resume, replica)
        self._fleet.set_suspended(replica, True)

    def resume(self, replica: str) -> None:
        if suspension := self._suspensions.pop(replica, None):
            suspension.cancel()
            self._fleet.set_suspended(replica, False)
