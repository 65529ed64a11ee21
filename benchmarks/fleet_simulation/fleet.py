"""A simulated fleet under either router and either autoscaler. Our router and autoscaler are the product's own code."""

import functools
import itertools
import math
import random
import statistics
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from ray.serve.autoscaling_policy import _apply_delay_logic

from benchmarks.fleet_simulation.replica import MAX_SEQUENCES, EventClock, SimulatedEngine, SimulatedRequest
from benchmarks.fleet_simulation.traffic import Arrival
from vl_serve.fleet import autoscaler
from vl_serve.fleet.replica.cost import ReplicaLoad
from vl_serve.fleet.replica.meter import LoadMeter
from vl_serve.fleet.table import Booking, RoutingTable

HOP_S = 0.005  # between an ingress and a replica, each way
REPORT_PERIOD_S, REPORT_LAG_S = 2.0, 1.0  # so a report is 1 to 3 s old
SAMPLE_PERIOD_S = 2.0
POLL_S = 0.05
# The least and the most time for which a new replica is paid for, and of no use.
WARM_NODE_S, NEW_NODE_S = (60.0, 60.0), (360.0, 600.0)
LATE_S = 30.0  # max_queue_delay_s. The simulation refuses nothing, and counts the requests that waited longer


def warm_up_s(start_s: tuple[float, float]) -> float:
    """The beginning of a run, in which a fleet grows from its arbitrary first size. It is left out of every figure."""
    return 140.0 + max(start_s)


@dataclass(frozen=True)
class Policies:
    """The defaults are those of configs/prod.yaml."""

    our_router: bool = True  # or the shorter of two random queues, whose lengths it knows exactly
    target_queue_delay_s: float = 2.0
    warm_headroom: float = 0.0
    downscale_delay_starts: float = 2.0
    target_ongoing_requests: float | None = None  # if set, scaling counts requests
    look_back_period_s: float = 4.0
    upscale_delay_s: float = 0.0
    downscale_delay_s: float = 300.0
    max_share: float = 1.0  # max_replicas, as a share of the fleet's size


class SimulationResult(NamedTuple):
    median_s: float
    p99_s: float
    late_share: float
    gpu_hours: float
    peak_replicas: int


class SimulatedReplica:
    def __init__(self, fleet: "SimulatedFleet", name: str) -> None:
        self.name, self._fleet = name, fleet
        self.start_s = fleet.draw_start_s()
        self.engine = SimulatedEngine(fleet.clock, self._first_token, self._finish)
        metered = fleet.policies.our_router or fleet.policies.target_ongoing_requests is None
        self.meter = LoadMeter(MAX_SEQUENCES) if metered else None
        self.samples: deque = deque(maxlen=fleet.window)
        self.assigned = 0  # requests on their way or open
        self._listeners: list[RoutingTable] = []  # the ingresses that have sent it a request

    def load(self) -> ReplicaLoad:
        return self.meter.load(self.engine.stats, self._fleet.clock.now)

    def accept(self, request: SimulatedRequest, table: RoutingTable | None, booking: Booking | None) -> None:
        if self.meter:
            self.meter.add(request.id, request.arrival.profile, self.engine.stats)
        self.engine.submit(request)
        if booking:
            if table not in self._listeners:
                self._listeners.append(table)
            self._fleet.clock.after(HOP_S, self._confirm, table, booking, self._send_load())

    def _confirm(self, table: RoutingTable, booking: Booking, load: ReplicaLoad) -> None:
        table.set_load(self.name, load)
        table.release(booking)

    def _send_load(self) -> ReplicaLoad:
        load = self.load()
        if self.meter.should_broadcast(load):
            self._fleet.clock.after(HOP_S, self._broadcast, load)
        return load

    def _broadcast(self, load: ReplicaLoad) -> None:
        for table in self._listeners:
            table.set_load(self.name, load)

    def _first_token(self, request: SimulatedRequest) -> None:
        self._fleet.record(request)
        if self.meter:
            self.meter.first_token(request.id)
        if self._listeners:
            self._send_load()

    def _finish(self, request: SimulatedRequest) -> None:
        self.assigned -= 1
        if self.meter:
            self.meter.remove(request.id, request.arrival.output_tokens)
        if self._listeners:
            self._send_load()


class SimulatedFleet:
    def __init__(self, size: int, policies: Policies, seed: int, start_s: tuple[float, float] = WARM_NODE_S) -> None:
        self.draw_start_s = functools.partial(random.Random(f"starts {seed}").uniform, *start_s)
        self._warm_up_s = warm_up_s(start_s)
        self.size, self.policies, self.clock = size, policies, EventClock()
        self.window = max(round(policies.look_back_period_s / SAMPLE_PERIOD_S), 1)
        self._random = random.Random(seed)
        self._names = map(str, itertools.count())
        self._tables = [RoutingTable(seed + number) for number in range(max(size // 64, 2))]  # one for each ingress
        self._held: list[deque[SimulatedRequest]] = [deque() for _ in self._tables]
        self._replicas: dict[str, SimulatedReplica] = {}  # every replica ever started
        self._running: list[SimulatedReplica] = []
        self._starting: list[SimulatedReplica] = []
        self._draining: list[SimulatedReplica] = []
        self._ongoing: deque[tuple[int, int]] = deque(maxlen=self.window)  # in replicas, and held
        self._policy_state: dict = {}
        self._delay_state: dict = {}
        self._first_token_s: list[float] = []
        self._gpu_s = self._peak = 0

    def run(self, arrivals: list[Arrival]) -> SimulationResult:
        self._resize(self.size // 3 + 1)
        for replica in list(self._starting):
            self._ready(replica)
        self._end = arrivals[-1].at
        self.clock.after(SAMPLE_PERIOD_S, self._scale)
        if self.policies.our_router:
            self._report()
        for number, arrival in enumerate(arrivals):
            self.clock.run_until(arrival.at)
            self._arrive(SimulatedRequest(str(number), arrival))
        measured = sum(arrival.at >= self._warm_up_s for arrival in arrivals)
        while len(self._first_token_s) < measured:
            self.clock.run_until(self.clock.now + 10)
        median_s, p99_s = np.percentile(self._first_token_s, [50, 99])
        late_share = sum(seconds > LATE_S for seconds in self._first_token_s) / measured
        return SimulationResult(float(median_s), float(p99_s), late_share, self._gpu_s / 3600, self._peak)

    def record(self, request: SimulatedRequest) -> None:
        if request.arrival.at >= self._warm_up_s:
            self._first_token_s.append(self.clock.now + HOP_S - request.arrival.at)

    def _arrive(self, request: SimulatedRequest) -> None:
        if self.policies.our_router:
            ingress = self._random.randrange(len(self._tables))
            self._held[ingress].append(request)
            if len(self._held[ingress]) == 1:
                self._route(self._tables[ingress], self._held[ingress])
        else:
            pair = self._random.sample(self._running, min(len(self._running), 2))
            self._send(min(pair, key=lambda replica: replica.assigned), request, None, None)

    def _route(self, table: RoutingTable, held: deque[SimulatedRequest]) -> None:
        while held and (booking := table.choose(held[0].arrival.profile, self.clock.now)):
            self._send(self._replicas[booking.replica], held.popleft(), table, booking)
        if held:
            self.clock.after(POLL_S, self._route, table, held)

    def _send(
        self, replica: SimulatedReplica, request: SimulatedRequest, table: RoutingTable | None, booking: Booking | None
    ) -> None:
        replica.assigned += 1
        self.clock.after(HOP_S, replica.accept, request, table, booking)

    def _report(self) -> None:
        reports = [
            (replica.name, replica.load(), array("Q", [*replica.engine.pages, *replica.engine.embeddings]).tobytes())
            for replica in self._running
        ]
        self.clock.after(REPORT_LAG_S, self._deliver, reports)
        self.clock.after(REPORT_PERIOD_S, self._report)

    def _deliver(self, reports: list[tuple[str, ReplicaLoad, bytes]]) -> None:
        for table in self._tables:
            for name, load, cached in reports:
                table.set_load(name, load)
                table.set_cached(name, cached, load.taken_at)

    def _scale(self) -> None:
        self._draining = [replica for replica in self._draining if replica.assigned]
        target = len(self._running) + len(self._starting)
        if self._warm_up_s <= self.clock.now <= self._end:
            self._gpu_s += (target + len(self._draining)) * SAMPLE_PERIOD_S
            self._peak = max(self._peak, target)
        self._ongoing.append((sum(replica.assigned for replica in self._running), sum(map(len, self._held))))
        running, held = (statistics.fmean(column) for column in zip(*self._ongoing, strict=True))
        config = SimpleNamespace(**vars(self.policies), downscale_to_zero_delay_s=None)
        if self.policies.target_ongoing_requests:
            desired = math.ceil((running + held) / self.policies.target_ongoing_requests)
        else:
            context = SimpleNamespace(
                aggregated_metrics=self._sample(),
                target_num_replicas=target,
                total_queued_requests=held,
                total_num_requests=running + held,
                policy_state=self._policy_state,
                current_time=self.clock.now,
                config=config,
            )
            desired, self._policy_state = autoscaler.policy(context)
        decided, _ = _apply_delay_logic(desired, target, config, self._delay_state, _now=self.clock.now)
        self._resize(min(max(decided, 1), math.ceil(self.size * self.policies.max_share)))
        self.clock.after(SAMPLE_PERIOD_S, self._scale)

    def _sample(self) -> dict[str, dict[str, float]]:
        metrics: dict = defaultdict(dict)
        for replica in self._running:
            replica.samples.append(replica.meter.demand(replica.load(), SAMPLE_PERIOD_S))
            for name, column in zip(autoscaler.ReplicaDemand._fields, zip(*replica.samples, strict=True), strict=True):
                metrics[name][replica.name] = sum(column) / len(column)
            metrics[autoscaler.TARGET_DELAY_KEY][replica.name] = self.policies.target_queue_delay_s
            metrics[autoscaler.HEADROOM_KEY][replica.name] = self.policies.warm_headroom
            metrics[autoscaler.HOLD_KEY][replica.name] = self.policies.downscale_delay_starts
            metrics[autoscaler.START_KEY][replica.name] = replica.start_s
        return metrics

    def _resize(self, target: int) -> None:
        """Like Serve, it gives up replicas that are starting before the newest of those that run."""
        while len(self._running) + len(self._starting) < target:
            replica = SimulatedReplica(self, next(self._names))
            self._replicas[replica.name] = replica
            self._starting.append(replica)
            self.clock.after(replica.start_s, self._ready, replica)
        del self._starting[max(target - len(self._running), 0) :]
        if len(self._running) > target:
            self._draining += self._running[target:]
            del self._running[target:]
            self._publish()

    def _ready(self, replica: SimulatedReplica) -> None:
        if replica in self._starting:
            self._starting.remove(replica)
            self._running.append(replica)
            self._publish()

    def _publish(self) -> None:
        names = dict.fromkeys(replica.name for replica in self._running)
        for table in self._tables if self.policies.our_router else ():
            table.set_replicas(names)
