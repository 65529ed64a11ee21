"""Sums up a scheduler's state for routers, autoscalers and dashboards."""

import dataclasses

from vl_engine.protocol.prefix import PAGE_SIZE
from vl_engine.protocol.stats import Counters, EngineStats, Rates
from vl_engine.scheduler.adapters import AdapterQueue
from vl_engine.scheduler.scheduler import Scheduler
from vl_engine.scheduler.sequence import Sequence, Status


def snapshot(scheduler: Scheduler, rates: Rates, counters: Counters, adapters: AdapterQueue) -> EngineStats:
    pool, entries = scheduler.cache.pool, scheduler.embeddings.entries
    unencoded = {key: max(entry.work_left for entry in each) for key, each in entries.items()}
    held_back = [each for sequences in adapters.waiting.values() for each in sequences]
    waiting_tokens = prefill_tokens = 0
    counted: set[bytes] = set()
    for sequence in (*scheduler.running, *scheduler.waiting):
        if sequence.decoding or not sequence.uncomputed:
            continue
        start = max(sequence.computed, _expected_hit(sequence, scheduler, counted))
        prefill_tokens += len(sequence.tokens) - start
        if sequence.status is Status.WAITING:
            waiting_tokens += len(sequence.tokens) - start
            for span in (span for span in sequence.spans if span.end > start):
                unencoded.setdefault(span.media.key, span.media.weighted_patches)
    return EngineStats(
        rates=rates,
        counters=dataclasses.replace(counters, preemptions=scheduler.preemptions),
        running=len(scheduler.running),
        waiting=len(scheduler.waiting) + len(held_back),
        pending_patches=round(sum(unencoded.values())),
        pending_prefill_tokens=prefill_tokens,
        kv_tokens=pool.size * PAGE_SIZE,
        kv_used_tokens=(pool.size - pool.available) * PAGE_SIZE,
        kv_waiting_tokens=waiting_tokens,
        cached_prefixes=scheduler.cache.advertised,
        cached_media=scheduler.embeddings.advertised,
        held_back_tokens=sum(sequence.uncomputed for sequence in held_back),
        held_back_patches=round(
            sum({s.media.key: s.media.weighted_patches for e in held_back for s in e.spans}.values())
        ),
        adapters=frozenset(slot.digest for slot in adapters.slots if slot.digest),
    )


def _expected_hit(sequence: Sequence, scheduler: Scheduler, counted: set[bytes]) -> int:
    """The tokens that the cache, or a sequence further ahead with the same prompt, will spare this one."""
    digests = sequence.page_hashes[: sequence.reusable_pages]
    if digests and digests[-1] in counted:
        return len(digests) * PAGE_SIZE
    counted.update(digests[-1:])
    return len(scheduler.cache.match(sequence)) * PAGE_SIZE
