"""The peak memory of the ViT and of the whole rank, beside the plan. A peak above the plan fails."""

import time
from typing import Any

import torch

from benchmarks.gpu_check.peak_memory import MemoryReading
from benchmarks.gpu_check.probe import RankProbe
from benchmarks.gpu_check.probed_llm import GREEDY, ProbedLLM, full_size_llm
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results
from vl_engine.models.interfaces import as_clip
from vl_engine.planning.working_memory import encoder_peak_bytes
from vl_engine.protocol.request import Media

OUTPUT = 16  # tokens


def run(size: Size) -> Results:
    yield from measure(full_size_llm(size))


def measure(llm: ProbedLLM) -> Results:
    limits, plan, on_gpu = llm.findings.limits, llm.findings.plan, llm.info.device != "cpu"
    yield "plan", {"weights": plan.weights, "working": plan.working, "overhead": plan.overhead, "kv": plan.cache}

    image = llm.largest_image()
    yield "vision_peak", beside_plan(*llm.in_rank(_vision_peak, image.media[0]), on_gpu)

    llm.in_rank(reset_peak)
    before, started = llm.in_rank(RankProbe.counters), time.perf_counter()
    (answer,) = llm.answers([image], 1, **GREEDY)
    result = {"ok": len(answer) == 1, "patches": image.media[0].grid.patches}
    yield "largest_image", result | {"first_token_s": time.perf_counter() - started}

    # Full steps and a full batch with the costliest sampling, while the largest image is encoded between them.
    length = limits.step_tokens // limits.max_seqs
    prompts = [llm.largest_image(), *(llm.text(length) for _ in range(limits.max_seqs - 2))]
    prompts.append(llm.text(limits.max_model_len - OUTPUT))
    answers = llm.answers(prompts, OUTPUT, temperature=1.0, top_p=0.9, logprobs=5)
    discarded = llm.in_rank(RankProbe.counters).out_of_memory - before.out_of_memory
    complete = all(len(answer) == OUTPUT for answer in answers)
    yield "full_load", {"ok": complete and not discarded, "requests": len(prompts), "out_of_memory": discarded}

    yield "host", llm.in_rank(_pinned_memory)

    # Only the warm-up stands in for a full embedding cache, so its peak may be the higher.
    tensors = plan.weights + plan.working + plan.cache
    for name, peak in ("warm_up", llm.in_rank(_warm_up_peak)), ("full_load", llm.in_rank(read_peak)):
        yield f"{name}_tensors_peak", beside_plan(peak.tensors, tensors, on_gpu)
        yield f"{name}_whole_peak", beside_plan(peak.whole, tensors + plan.overhead, on_gpu)


def beside_plan(peak: int, planned: int, on_gpu: bool) -> dict[str, Any]:
    """The plan is for a GPU, so a CPU's peak is not judged."""
    figures = {"peak_bytes": peak, "planned_bytes": planned, "spare_bytes": planned - peak}
    return {"ok": peak <= planned, **figures} if on_gpu else figures


def reset_peak(probe: RankProbe) -> int:
    return probe.memory.reset()


def read_peak(probe: RankProbe) -> MemoryReading:
    return probe.memory.read()


def _pinned_memory(probe: RankProbe) -> dict[str, int]:
    """After the largest image: torch gives none of it back."""
    on_gpu = probe.worker.model.copier.device.type == "cuda"
    return {"pinned_bytes": torch.cuda.host_memory_stats()["allocated_bytes.current"] if on_gpu else 0}


def _warm_up_peak(probe: RankProbe) -> MemoryReading:
    return probe.warm_up_peak


def _vision_peak(probe: RankProbe, image: Media) -> tuple[int, int]:
    """The peak and the plan, from the pixels to the embeddings."""
    model, clip = probe.worker.model, as_clip(image.source.load())
    before = probe.memory.reset()
    model.vision([clip], model.pixels)
    return probe.memory.read().tensors - before, encoder_peak_bytes(model, probe.findings.limits)
