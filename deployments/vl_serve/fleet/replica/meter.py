"""Estimates a replica's load for the routers and the autoscaler. It does no I/O and reads no clock."""

from collections import Counter
from dataclasses import dataclass

from vl_engine.protocol.stats import EngineStats
from vl_serve.fleet.autoscaler import ReplicaDemand
from vl_serve.fleet.replica import cost
from vl_serve.fleet.replica.cost import AdapterProfile, ReplicaLoad, RequestProfile, WorkByClass

# Routers assume that a backlog drains in real time. They get a `LoadUpdate` when that is wrong by more than this.
MAX_DRIFT_S = 0.02


@dataclass(slots=True)
class _PendingPrefill:
    """The uncached part of a request that has no token yet."""

    ordinal: int  # among the requests submitted to the engine, from 1
    tokens: int
    patches: int
    service_s: float = 0.0


class LoadMeter:
    """Combines the engine's stats, which lag by a step or more, with the requests that are open now."""

    def __init__(self, max_sequences: int, adapter_slots: int = 0) -> None:
        self._max_sequences, self._adapter_slots = max_sequences, max(adapter_slots, 1)
        self._adapters: Counter[AdapterProfile] = Counter()  # the open requests of each
        self._open: dict[str, tuple[RequestProfile, float]] = {}  # with the output expected of each choice
        self._prefilling: dict[str, _PendingPrefill] = {}
        self._submitted = self._finished = self._sequences = 0
        self._expected_output = 0.0  # of all open sequences
        self._typical_output: float = ReplicaLoad().output_tokens
        self._service_s = 0.0  # of recent requests
        self._work_s = 0.0  # taken on since `demand` was last called
        self._last_broadcast = ReplicaLoad()

    def add(self, id: str, profile: RequestProfile, stats: EngineStats) -> None:
        cached = max((length for length, key in profile.prefix_hashes if key in stats.cached_prefixes), default=0)
        patches = sum(item.missing_patches(stats.cached_media) for item in profile.media if item.end > cached)
        self._submitted += 1
        prefill = _PendingPrefill(self._submitted, profile.tokens - cached, patches)
        output = cost.expected_output(profile, self._typical_output)
        self._open[id], self._prefilling[id] = (profile, output), prefill
        self._sequences += profile.choices
        if profile.adapter:
            self._adapters[profile.adapter] += 1
        self._expected_output += profile.choices * output

        load = self._capacity(stats)
        prefill_s = cost.prefill_s(load, prefill.tokens, prefill.patches)
        self._work_s += prefill_s + profile.choices * output * load.decode_token_s
        prefill.service_s = cost.service_s(load, profile, prefill_s)
        # Weighted by the queue, so that a burst's own requests soon outweigh whatever came before it.
        self._service_s += (prefill.service_s - self._service_s) / min(len(self._prefilling), 32)

    def withdraw(self, id: str) -> None:
        """Says that an added request will never reach the engine, whose count of requests must stay in step."""
        self._submitted -= 1
        self._prefilling.pop(id, None)

    def first_token(self, id: str) -> None:
        self._prefilling.pop(id, None)

    def remove(self, id: str, output_tokens: int | None = None) -> None:
        """`output_tokens` is the total of all choices, if the request ran to its end."""
        self._prefilling.pop(id, None)
        profile, output = self._open.pop(id)
        self._sequences -= profile.choices
        if profile.adapter:
            self._adapters -= Counter([profile.adapter])  # which forgets one that has no request left
        self._expected_output -= profile.choices * output
        if output_tokens is not None:
            self._finished += 1
            self._typical_output += (output_tokens / profile.choices - self._typical_output) / min(self._finished, 64)

    def load(self, stats: EngineStats, now: float) -> ReplicaLoad:
        load = self._capacity(stats)
        if not self._open:
            return load._replace(taken_at=now)
        unfinished_s = unseen_s = 0.0
        kv_demand = stats.kv_used_tokens + stats.kv_waiting_tokens
        for prefill in self._prefilling.values():
            seconds = cost.prefill_s(load, prefill.tokens, prefill.patches)
            unfinished_s += seconds
            if prefill.ordinal > stats.counters.requests:
                unseen_s += seconds
                kv_demand += prefill.tokens
        # The engine's stats say how far each prefill has come, and this meter knows which have ended since.
        reported_s = cost.prefill_s(load, stats.pending_prefill_tokens, stats.pending_patches)
        return load._replace(taken_at=now, backlog_s=min(reported_s + unseen_s, unfinished_s), kv_demand=kv_demand)

    def longest_step_s(self, stats: EngineStats, step_tokens: int) -> float:
        """The estimate of a step that encodes all waiting pictures, and prefills as many tokens as a step may."""
        load, prefills = self._capacity(stats), self._prefilling.values()
        tokens = max(sum(prefill.tokens for prefill in prefills), stats.pending_prefill_tokens)
        patches = max(sum(prefill.patches for prefill in prefills), stats.pending_patches)
        return float(cost.step_s(load) + cost.prefill_s(load, min(tokens, step_tokens), patches))

    def waiting_work(self) -> WorkByClass:
        """The requests that have no token yet."""
        work: WorkByClass = {}
        for id, prefill in self._prefilling.items():
            scheduling = self._open[id][0].scheduling
            work[scheduling] = work.get(scheduling, 0.0) + prefill.service_s
        return work

    def should_broadcast(self, load: ReplicaLoad) -> bool:
        """Whether routers need `load` before the next report. If so, the caller must send it to them."""
        last = self._last_broadcast
        extrapolated = last._replace(backlog_s=max(last.backlog_s - (load.taken_at - last.taken_at), 0.0))
        if abs(cost.wait_s(load) - cost.wait_s(extrapolated)) <= MAX_DRIFT_S:
            return False
        self._last_broadcast = load
        return True

    def demand(self, load: ReplicaLoad, elapsed_s: float, stats: EngineStats | None = None) -> ReplicaDemand:
        """The autoscaling metrics for the `elapsed_s` since the last call.

        Work that `stats` shows waiting for an adapter's slot is no backlog, but another replica would take it.
        """
        held_back_s = cost.prefill_s(load, stats.held_back_tokens, stats.held_back_patches) if stats else 0.0
        work_s, self._work_s = self._work_s, 0.0
        return ReplicaDemand(
            queued_s=float(cost.wait_s(load, choices=0)) + held_back_s,
            utilization=work_s / elapsed_s,
            occupancy=float(cost.occupancy(load)),
            request_s=self._service_s,
        )

    def _capacity(self, stats: EngineStats) -> ReplicaLoad:
        rates = stats.rates
        return ReplicaLoad(
            sequences=self._sequences,
            output_tokens=self._expected_output / self._sequences if self._sequences else self._typical_output,
            max_sequences=self._max_sequences,
            kv_tokens=stats.kv_tokens,
            step_s=rates.step_s,
            patch_s=rates.patch_s,
            prefill_token_s=rates.prefill_token_s,
            decode_token_s=rates.decode_token_s,
            growth_s=rates.growth_s,
            growth_rate=rates.growth_rate,
            adapter_slots=self._adapter_slots,
            open_adapters=len(self._adapters),
        )
