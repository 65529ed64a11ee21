"""Serve's request router for the engine deployment. It hands each event and decision to a `ReplicaSelector`.

Serve builds it in the ingress, from a copy of this module pickled by value, and `ServeBackend` then connects it.
"""

import contextlib
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from vl_serve import ray_internals
from vl_serve.fleet.interfaces import ReplicaSelector
from vl_serve.fleet.replica.messages import ReplicaReport, ReplicaRequest


class ReportingRouter(RequestRouter):
    """Forwards Serve's replica list, which admission, health and metrics need whichever router picks the replica."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.selector: ReplicaSelector | None = None
        self.replica_ids: dict[str, ReplicaID] = {}

    def connect(self, selector: ReplicaSelector) -> None:
        self.selector = selector
        self._forward_replicas(list(self.curr_replicas.values()))

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._forward_replicas(replicas)
        super().update_replicas(replicas)

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        if self.selector:
            self.selector.mark_dead(replica_id.unique_id)
        super().on_replica_actor_died(replica_id)

    def _forward_replicas(self, replicas: list[RunningReplica]) -> None:
        self.replica_ids = {replica.replica_id.unique_id: replica.replica_id for replica in replicas}
        if self.selector:
            reports = {}
            for replica in replicas:
                with contextlib.suppress(ValueError):  # it runs another release, and serves that release's ingresses
                    reports[replica.replica_id.unique_id] = ReplicaReport.from_routing_stats(replica.routing_stats)
            self.selector.update_replicas(reports)


class CacheAwareRouter(ReportingRouter):
    """Sends each request to the replica that the selector names."""

    max_num_routing_tasks = ray_internals.UNLIMITED_ROUTING_TASKS

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None and self.selector is not None
        ray_internals.back_off_between_choices(pending_request)
        request: ReplicaRequest = pending_request.args[0]
        # While this waits, Serve counts the request as queued, which is how the autoscaler learns of it.
        name = await self.selector.choose_replica(request.attempt_id)
        replica = self.curr_replicas.get(self.replica_ids[name]) if name in self.replica_ids else None
        return [[replica]] if replica else []
