"""The routing policy: picks the replica with the lowest expected time to first token. No I/O, and no clock."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from vl_serve.fleet.replica import cost
from vl_serve.fleet.replica.cost import AdapterProfile, ReplicaLoad, RequestProfile

# A backlog is assumed to drain in real time, but for no longer than reports can lag: a silent replica may be stuck.
MAX_AGE_S = 3.0
# A request's own prefill time is counted twice, because it also delays the requests behind it.
OWN_COST_WEIGHT = 2.0
# The penalty for each uncached image or adapter: it must also be decoded, and takes room in a second replica's cache.
MISS_S = 0.05
# Assumed, in bytes a second: an adapter's file from the catalog to a replica's node, and from there into a slot.
ADAPTER_COPY_RATE = 200e6
ADAPTER_LOAD_RATE = 1e9
# The largest random share added to a request's cost, so that ingresses do not all pick the same one of near equals.
JITTER = 0.5
# When every replica has this much work waiting, requests are held in the ingress, where a new replica can take them.
HOLD_S = MAX_AGE_S

_NO_FINGERPRINTS = np.empty(0, np.uint64)


@dataclass(eq=False)
class Booking:
    """Load reserved for a request that is on its way to a replica, and so is not yet in that replica's reports."""

    replica: str
    profile: RequestProfile
    prefill_s: float


@dataclass
class _ReplicaEntry:
    column: int
    load: ReplicaLoad
    bookings: list[Booking] = field(default_factory=list)
    cached: np.ndarray = field(default_factory=lambda: _NO_FINGERPRINTS)  # from its last report
    # The fingerprints of requests just sent to it, each with the time by which its reports should include it.
    predicted: dict[int, float] = field(default_factory=dict)


class RoutingTable:
    """Each replica's load, cache contents and bookings, as one ingress knows them.

    A replica has a column in each array, so that one routing decision costs a few vector operations.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._random = np.random.default_rng(seed)
        self._replicas: dict[str, _ReplicaEntry] = {}
        self._names: list[str | None] = []  # of each column
        self._loads = np.empty((len(ReplicaLoad._fields), 0))  # [field, column], with booked sequences and tokens
        self._booked_s = np.empty(0)  # [column]: the bookings' prefill, which does not drain before it arrives
        self._excluded = np.empty(0)  # [column]: infinity where there is no replica, else 0
        self._cached: dict[int, int] = {}  # for a fingerprint, a bit for each column that has reported it
        self._predicted: dict[int, int] = {}  # the same, for each column that has just been sent it
        self.untried: Collection[str] = ()  # replicas whose rates are still those that they measured at start-up
        self.latest_load = ReplicaLoad()  # of any replica: its rates and capacity stand for the fleet's

    def __len__(self) -> int:
        return len(self._replicas)

    def __contains__(self, name: object) -> bool:
        return name in self._replicas

    def set_replicas(self, names: Collection[str]) -> None:
        """Sets the replicas that take requests. One that has not reported counts as an idle copy of the others."""
        for name in [name for name in self._replicas if name not in names]:
            self._set_cached(self._replicas[name], _NO_FINGERPRINTS, np.inf)
            column = self._replicas.pop(name).column
            self._names[column], self._excluded[column] = None, np.inf
        for name in names:
            if name not in self._replicas:
                if None not in self._names:
                    self._names.append(None)
                    self._loads = np.column_stack([self._loads, ReplicaLoad()])
                    self._booked_s, self._excluded = np.append(self._booked_s, 0.0), np.append(self._excluded, np.inf)
                column = self._names.index(None)
                self._names[column], self._excluded[column] = name, 0.0
                idle = self.latest_load._replace(taken_at=0.0, backlog_s=0.0, sequences=0, kv_demand=0)
                self._replicas[name] = _ReplicaEntry(column, idle)
                self._write_column(self._replicas[name])

    def set_load(self, name: str, load: ReplicaLoad) -> None:
        """Ignores a load that is older than the known one, since reports and load updates can overtake each other."""
        replica = self._replicas.get(name)
        if replica and load.taken_at >= replica.load.taken_at:
            replica.load = self.latest_load = load
            self._write_column(replica)

    def set_cached(self, name: str, fingerprints: bytes, taken_at: float) -> None:
        """Replaces what a replica is known to hold, so that evictions show. See `ReplicaReport.cached`."""
        if replica := self._replicas.get(name):
            self._set_cached(replica, np.frombuffer(fingerprints, np.uint64), taken_at)

    def least_wait_s(self, now: float) -> float:
        """The wait at the least busy replica; infinity if there is none."""
        return float((cost.wait_s(self._aged(now)) + self._excluded).min(initial=np.inf))

    def choose(
        self, profile: RequestProfile, now: float, avoid: Collection[str] = (), ahead: float = 1.0
    ) -> Booking | None:
        """Books the best replica, or returns None if the request should be held.

        A replica in `avoid` is chosen only if there is no other. `ahead` is the share of a replica's backlog that it
        would run before this request.
        """
        load = self._aged(now)
        excluded = self._excluded
        if avoided := [self._replicas[name].column for name in avoid if name in self._replicas]:
            excluded = excluded.copy()
            excluded[avoided] = np.inf if len(avoided) < len(self) else 0.0
        wait_s = cost.wait_s(load, profile.tokens, profile.choices) + excluded
        # Whether to hold does not depend on the request's size, or a large one would wait for ever.
        if not self or (ahead * wait_s.min() > HOLD_S and ahead * (cost.wait_s(load) + excluded).min() > HOLD_S):
            return None
        load = self._hoping(load)
        prefill_s, misses = self._own_cost(load, profile)
        if profile.adapter:
            wait_s = wait_s + self._adapter_s(load, profile.adapter)
        jitter = 1 + JITTER * self._random.random(len(excluded))
        column = int((wait_s + misses * MISS_S + (OWN_COST_WEIGHT * prefill_s + cost.step_s(load)) * jitter).argmin())

        name = self._names[column]
        assert name is not None
        replica, booking = self._replicas[name], Booking(name, profile, float(prefill_s[column]))
        replica.bookings.append(booking)
        self._write_column(replica)
        due = now + float(wait_s[column]) + booking.prefill_s + MAX_AGE_S
        for key in profile.fingerprints:
            replica.predicted[key] = due
            self._predicted[key] = self._predicted.get(key, 0) | 1 << column
        return booking

    def release(self, booking: Booking) -> None:
        """Ends a booking, because the replica's own load now counts the request or because it never arrived."""
        replica = self._replicas.get(booking.replica)
        if replica and booking in replica.bookings:
            replica.bookings.remove(booking)
            self._write_column(replica)

    def _aged(self, now: float) -> ReplicaLoad:
        """Every replica's load, extrapolated to `now` and with its bookings added."""
        taken_at, backlog_s, *rest = self._loads
        age_s = np.minimum(np.maximum(now - taken_at, 0.0), MAX_AGE_S)
        return ReplicaLoad(taken_at, np.maximum(backlog_s - age_s, 0.0) + self._booked_s, *rest)

    def _hoping(self, load: ReplicaLoad) -> ReplicaLoad:
        """Counts an untried replica as the fastest, or one that started in a slow moment would never get work."""
        if not (columns := [self._replicas[name].column for name in self.untried if name in self._replicas]):
            return load
        names = "step_s", "patch_s", "prefill_token_s", "decode_token_s", "growth_s"
        rates = {name: getattr(load, name).copy() for name in names}
        for rate in rates.values():
            rate[columns] = (rate + self._excluded).min()
        return load._replace(**rates)

    def _own_cost(self, load: ReplicaLoad, profile: RequestProfile) -> tuple[np.ndarray, cost.FloatOrArray]:
        """The request's seconds of prefill at each replica, and how many of its images that replica lacks."""
        cached = np.zeros(len(self._names))
        # Only a replica's longest prefix counts, so a length is skipped if its holders all have the next one too.
        holders = [self._holders(key) for _, key in profile.prefix_hashes]
        for (length, _), these, further in zip(profile.prefix_hashes, holders, [*holders[1:], 0], strict=False):
            if these & ~further:
                cached[self._columns(these)] = length
        patches: cost.FloatOrArray = 0.0
        misses: cost.FloatOrArray = 0
        for media in profile.media:
            missing = (cached < media.end) & ~self._columns(self._holders(media.fingerprint))
            if media.pairs:  # a share of it. Few sets of replicas hold them, however many they are
                counts = Counter(map(self._holders, media.pairs))
                missing = missing * sum(n * ~self._columns(bits) for bits, n in counts.items()) / len(media.pairs)
            patches, misses = patches + media.patches * missing, misses + missing
        return cost.prefill_s(load, profile.tokens - cached, patches), misses

    def _adapter_s(self, load: ReplicaLoad, adapter: AdapterProfile) -> np.ndarray:
        """The seconds until each replica has the adapter in a slot: to copy it, to load it, and to free a slot."""
        copy_s = adapter.size / ADAPTER_COPY_RATE * ~self._columns(self._holders(adapter.file_key))
        # Each slot is given up when its sequences end, and the adapters that wait already come first.
        turns = np.maximum(load.open_adapters + 1 - load.adapter_slots, 0.0) / load.adapter_slots
        load_s = MISS_S + adapter.size / ADAPTER_LOAD_RATE + turns * load.output_tokens * cost.step_s(load)
        return copy_s + load_s * ~self._columns(self._holders(adapter.slot_key))

    def _holders(self, key: int) -> int:
        """A bit for each column whose replica has the fingerprint cached, or soon will."""
        return self._cached.get(key, 0) | self._predicted.get(key, 0)

    def _columns(self, bits: int) -> np.ndarray:
        count = len(self._names)
        packed = np.frombuffer(bits.to_bytes(count // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=count, bitorder="little").view(bool)

    def _write_column(self, replica: _ReplicaEntry) -> None:
        load, booked_s = replica.load, 0.0
        if bookings := replica.bookings:
            booked_s = sum(booking.prefill_s for booking in bookings)
            load = load._replace(
                sequences=load.sequences + sum(booking.profile.choices for booking in bookings),
                kv_demand=load.kv_demand + sum(booking.profile.tokens for booking in bookings),
            )
        self._loads[:, replica.column], self._booked_s[replica.column] = load, booked_s

    def _set_cached(self, replica: _ReplicaEntry, cached: np.ndarray, taken_at: float) -> None:
        expired = [key for key, due in replica.predicted.items() if due <= taken_at]
        for key in expired:
            del replica.predicted[key]
        _toggle_bits(self._predicted, expired, replica.column)
        _toggle_bits(self._cached, np.setxor1d(cached, replica.cached, assume_unique=True).tolist(), replica.column)
        replica.cached = cached


def _toggle_bits(index: dict[int, int], keys: Iterable[int], column: int) -> None:
    for key in keys:
        if bits := index.pop(key, 0) ^ 1 << column:
            index[key] = bits
