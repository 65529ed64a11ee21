"""The dispatcher's interfaces to the outside: Serve's handle, Serve's request router, and the clock."""

from collections.abc import Mapping
from typing import Protocol

from vl_engine.protocol.request import Request
from vl_serve.fleet.replica.cost import RequestProfile
from vl_serve.fleet.replica.messages import ReplicaReport


class ReplicaTransport(Protocol):
    """How the dispatcher reaches replicas."""

    async def send(self, attempt_id: int, request: Request, profile: RequestProfile, isolated: bool) -> None:
        """Delivers a request to the replica that `ReplicaSelector` names, and returns when that replica is done.

        The output goes to `Dispatcher.on_message`, and may arrive after this returns. UnavailableError means that no
        replica can run the request; any other exception, that this replica could not. Cancelling withdraws it.
        """


class ReplicaSelector(Protocol):
    """What a transport's request router tells the dispatcher, and asks of it."""

    def update_replicas(self, reports: Mapping[str, ReplicaReport | None]) -> None:
        """Gives every running replica, with its latest report if it has made one."""

    def mark_dead(self, replica: str) -> None:
        """Says that a replica has died, though it may still be listed as running."""

    async def choose_replica(self, attempt_id: int) -> str | None:
        """Waits until a replica has room for the attempt, and names it. None means that the attempt has ended.

        Asking again for the same attempt says that it could not be delivered to the replica named before.
        """


class Clock(Protocol):
    """The `time` module, or a stand-in for it. Sleeps and timeouts use the event loop's clock."""

    def monotonic(self) -> float: ...

    def time(self) -> float:
        """Unix time, which replicas stamp their loads with."""
