"""The 7B's speed with dummy weights, from a submitted request to its delivered tokens, beside the H100's targets."""

import statistics
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from benchmarks.gpu_check.probe import RankProbe
from benchmarks.gpu_check.probed_llm import GREEDY, ProbedLLM, full_size_llm
from benchmarks.gpu_check.sizes import Batch, Size
from benchmarks.gpu_check.stage import Results

REPEATS = 5


def run(size: Size) -> Results:
    """A missed target does not fail the stage: the card need not be an H100."""
    for workload, result in _measure(full_size_llm(size), size):
        if target := size.h100_targets.get(workload):
            result |= {"h100_target": target, "meets_target": result["seconds"] <= target}
        yield workload, result


def _measure(llm: ProbedLLM, size: Size) -> Results:
    """With the checkpoint's own sampling options, which are greedy with a repetition penalty."""
    single = size.single
    others = {
        "without_penalty_s": time_per_token(llm, single, **GREEDY),
        "top_p_s": time_per_token(llm, single, temperature=1.0, top_p=0.9),
    }
    yield "time_per_token", {"seconds": time_per_token(llm, single), **others}

    firsts = [next(llm.updates([llm.image(*size.image)], 1)) for _ in range(1 + REPEATS)][1:]
    seconds, _, update = sorted(firsts, key=lambda first: first[0])[REPEATS // 2]
    assert update.report and not update.report.cached_tokens and not any(update.report.cached_media)
    yield "image_first_token", {"seconds": seconds, "timings": asdict(update.report.timings)}

    for name, batch in (("short_batch", size.short_batch), ("long_batch", size.long_batch)):
        before = llm.in_rank(RankProbe.counters)
        updates = list(llm.updates([llm.text(batch.prompt) for _ in range(batch.requests)], batch.output))
        tokens = sum(len(update.token_ids) for _, _, update in updates)
        result = {"ok": tokens == batch.requests * batch.output, "seconds": updates[-1][0], **batch._asdict()}
        after = llm.in_rank(RankProbe.counters)
        counts = {"steps": after.steps - before.steps, "preemptions": after.preemptions - before.preemptions}
        yield name, result | counts | {"kv_tokens": llm.info.kv_tokens}


def time_per_step(llm: ProbedLLM, batch: Batch, **options: Any) -> float:
    """While all the requests decode, in an engine without drafts."""
    updates = llm.updates([llm.text(batch.prompt) for _ in range(batch.requests)], batch.output, **options)
    times: dict[int, list[float]] = {}
    for seconds, index, _ in updates:
        times.setdefault(index, []).append(seconds)
    start, end = max(each[0] for each in times.values()), min(each[-1] for each in times.values())
    return statistics.median(b - a for a, b in pairwise(times[0]) if start <= a and b <= end)


def time_per_token(llm: ProbedLLM, batch: Batch, **options: Any) -> float:
    per_token = []
    for _ in range(1 + REPEATS):
        times = [seconds for seconds, _, _ in llm.updates([llm.text(batch.prompt)], batch.output, **options)]
        per_token.append((times[-1] - times[0]) / (batch.output - 1))
    return statistics.median(per_token[1:])
