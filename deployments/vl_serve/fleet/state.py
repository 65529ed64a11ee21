"""Which replicas an ingress can route to, and their latest reports."""

import math
import time
from collections.abc import Mapping

from vl_serve.fleet.interfaces import Clock
from vl_serve.fleet.replica.cost import WorkByClass
from vl_serve.fleet.replica.messages import LoadUpdate, ReplicaReport
from vl_serve.fleet.table import RoutingTable

_REQUESTS_TO_LEARN_FROM = 4


class FleetState:
    """Keeps a `RoutingTable` to the replicas that Serve lists as running, less the dead, the hung and the silent.

    A replica that is leaving stays in the table only while there is no other.
    """

    def __init__(self, seed: int | None = None, clock: Clock = time, checkpoint: str | None = None) -> None:
        """Given a `checkpoint_name`, it leaves out the replicas that report another."""
        self._clock, self.checkpoint = clock, checkpoint
        self.table = RoutingTable(seed)
        self.listed: set[str] = set()  # the replicas that Serve lists as running
        self.leaving: set[str] = set()  # listed replicas whose node is about to go
        self.serving_since = 0.0  # the monotonic time at which the table last stopped being empty
        self.serving_until = -math.inf  # and that at which it last became empty
        self.max_model_len: int | None = None  # the least among the replicas; it is kept while there is none
        self._order: list[str] = []  # of `listed`, so that a seeded table repeats itself
        self._dead: set[str] = set()  # listed replicas whose actor or engine has died
        self._suspended: set[str] = set()  # replicas that have stopped answering, and may come back
        self._hung: set[str] = set()  # listed replicas whose engine has stopped working, and may come back
        self._reports: dict[str, ReplicaReport] = {}
        self._waiting: dict[str, tuple[float, WorkByClass]] = {}  # each replica's latest, and when it was taken

    def update(self, listed: Mapping[str, ReplicaReport | None], now: float) -> None:
        """Takes Serve's list of running replicas. A new replica has no report yet."""
        listed = {name: each for name, each in listed.items() if not each or self.checkpoint in (None, each.checkpoint)}
        self.listed, self._order = set(listed), list(listed)
        known, self._reports = self._reports, {name: report for name, report in listed.items() if report}
        self._dead = (self._dead & self.listed) | {name for name, each in self._reports.items() if not each.healthy}
        self.leaving = (self.leaving & self.listed) | {name for name, each in self._reports.items() if each.leaving}
        served = {name: report.counters.requests for name, report in self._reports.items()}
        self.table.untried = [name for name, requests in served.items() if requests < _REQUESTS_TO_LEARN_FROM]
        contexts = (report.info.max_model_len for report in self._reports.values())
        self.max_model_len = min(contexts, default=self.max_model_len)
        self._waiting = {name: work for name, work in self._waiting.items() if name in listed}
        self._hung &= self.listed
        if not self.table:
            self.serving_since = now
        self._set_replicas()
        for name, report in self._reports.items():
            if name not in known or known[name].load.taken_at != report.load.taken_at:
                self._apply(name, report)

    def set_load(self, update: LoadUpdate) -> None:
        self.table.set_load(update.replica, update.load)
        if update.load.taken_at >= self._waiting.get(update.replica, (0.0,))[0]:
            self._waiting[update.replica] = update.load.taken_at, update.waiting
            if update.hung != (update.replica in self._hung):
                self._hung ^= {update.replica}
                self._set_replicas()
        if update.leaving and update.replica not in self.leaving:
            self.leaving.add(update.replica)
            self._set_replicas()

    def mark_dead(self, name: str) -> None:
        """Stops routing to a replica now. Serve takes several health checks to do so."""
        self._dead.add(name)
        self._set_replicas()

    def set_suspended(self, name: str, suspended: bool) -> None:
        (self._suspended.add if suspended else self._suspended.discard)(name)
        self._set_replicas()

    def reports(self) -> dict[str, ReplicaReport]:
        """The latest report of each replica that takes requests."""
        return {name: report for name, report in self._reports.items() if name in self.table}

    def waiting_work(self) -> WorkByClass:
        """The work that has no first token yet at the replicas in the table, whichever ingress sent it."""
        total: WorkByClass = {}
        for name, (_, work) in self._waiting.items():
            for scheduling, seconds in work.items() if name in self.table else ():
                total[scheduling] = total.get(scheduling, 0.0) + seconds
        return total

    def _set_replicas(self) -> None:
        unusable = self._dead | self._suspended | self._hung
        usable = [name for name in self._order if name not in unusable]
        chosen = [name for name in usable if name not in self.leaving] or usable
        returning = [name for name in chosen if name not in self.table and name in self._reports]
        if self.table and not chosen:
            self.serving_until = self._clock.monotonic()
        self.table.set_replicas(dict.fromkeys(chosen))
        for name in returning:
            self._apply(name, self._reports[name])

    def _apply(self, name: str, report: ReplicaReport) -> None:
        self.set_load(LoadUpdate(name, report.load, report.waiting_work, hung=report.hung))
        self.table.set_cached(name, report.cached, report.load.taken_at)
