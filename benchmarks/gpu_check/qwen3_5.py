"""Qwen3.5: the recurrent kernels' times, a model with the 9B's heads, its checkpoints and drafts, and the whole 9B."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_check import answers, parity
from benchmarks.gpu_check.probe import RankProbe
from benchmarks.gpu_check.probed_llm import GREEDY, ProbedLLM
from benchmarks.gpu_check.qwen3 import check_parity, measure_full_size
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.speculation import step_seconds
from benchmarks.gpu_check.stage import Results, independently
from benchmarks.gpu_check.timing import device_seconds
from testbed.standins.qwen3_5 import tiny_hybrid
from testbed.standins.right_head import right_head
from vl_kernels.delta_shapes import DeltaShapes
from vl_kernels.selection.candidates import ANY_SHAPES, KernelTarget
from vl_kernels.selection.comparison import RandomInputs
from vl_kernels.selection.delta_cases import Run, random_state, random_weights, state_batch
from vl_kernels.selection.table import OPERATIONS

_ROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "rope_parameters": _ROPE}
_HEADS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_HEADS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DRAFT_ROWS = 4
_SAMPLED = {"temperature": 1.25, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0, "seed": 0}


def write_9b(folder: Path | str) -> Path:
    """Its config and small files, for dummy weights."""
    text = {"num_hidden_layers": 32, "layer_types": None, "hidden_size": 4096, "intermediate_size": 12288}
    text |= _HEADS | {"vocab_size": 248320, "max_position_embeddings": 262144}
    vision = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304}
    vision["num_position_embeddings"] = 2304
    return tiny_hybrid(folder, dtype="bfloat16", weights=False, text=text, vision=vision)


def run(size: Size) -> Results:
    on_gpu = size.device == "cuda"
    text = _HEADS if on_gpu else {"max_position_embeddings": 1024}
    folder = tiny_hybrid(tempfile.mkdtemp(), dtype="bfloat16", mtp=True, text=text)
    yield from independently(
        times=_kernel_times(size), parity=check_parity(str(folder), size), savings=_check_savings(folder, size)
    )
    if on_gpu:  # at toy size, the model above stands in for the 9B
        folder = write_9b(tempfile.mkdtemp())
    image = (68, 120) if on_gpu else size.image
    yield from measure_full_size("9b", str(folder), size, image, more=partial(_head_times, size=size))


def _check_savings(base: Path, size: Size) -> Results:
    """Neither a checkpoint nor a draft may change an answer. Sampling makes some of a right head's guesses wrong."""
    folder = right_head(Path(tempfile.mkdtemp(), "model"), base)
    with ProbedLLM(folder, size, dtype="float32", max_num_seqs=8, kv_cache_memory_bytes=2**30) as llm:
        cold, cached = (parity.chat(llm, "plain", **_SAMPLED) for _ in range(2))
        result, hits = answers.equal(cached, cold), llm.in_rank(RankProbe.counters).cached_prompt_tokens
        yield "from_checkpoints", result | {"ok": result["ok"] and hits > 0, "cached_tokens": hits}
        llm.in_rank(RankProbe.use_head, _DRAFT_ROWS - 1)
        for name, graphs in ("eager", False), ("graphs", True):
            llm.in_rank(RankProbe.use_graphs, graphs)
            before = llm.in_rank(RankProbe.counters)
            result = answers.equal(parity.chat(llm, name, **_SAMPLED), cold)
            after = llm.in_rank(RankProbe.counters)
            drafted = after.draft_tokens - before.draft_tokens
            accepted = after.accepted_draft_tokens - before.accepted_draft_tokens
            result["ok"] &= 0 < accepted < drafted
            yield f"head_drafts_{name}", result | {"drafted": drafted, "accepted": accepted}


def _head_times(llm: ProbedLLM, size: Size) -> Results:
    """Of one stream's step, with the head's guesses and the check of those before."""
    seconds = {}
    for guesses in range(_DRAFT_ROWS):
        llm.in_rank(RankProbe.use_head, guesses)
        llm.in_rank(RankProbe.take_log)
        llm.answers([llm.text(size.single.prompt)], size.single.output, **GREEDY)
        seconds[guesses] = step_seconds(llm.in_rank(RankProbe.take_log)[0], 1 + guesses)
    yield "head_step_time", {"seconds_by_guesses": seconds}


def _kernel_times(size: Size) -> Results:
    """Of one layer of the 27B, for each candidate. A rate counts the bytes of the states that are read and written."""
    on_gpu = size.device == "cuda"
    shapes, streams = (DeltaShapes(16, 48, 128, 128), 64) if on_gpu else (DeltaShapes(1, 2, 16, 16), 2)
    target = KernelTarget(torch.device(size.device), torch.bfloat16 if on_gpu else torch.float32, ANY_SHAPES)
    random = RandomInputs(target.dtype, target.device)
    states, weights = random_state(shapes, 1, streams, _DRAFT_ROWS * streams, random), random_weights(shapes, random)
    drafts = [Run(_DRAFT_ROWS, slot, slot, tentative=True) for slot in range(streams)]
    steps = {
        "decode/1": ("delta_decode", [Run(1, 0, 0)], []),
        f"decode/{streams}": ("delta_decode", [Run(1, slot, slot) for slot in range(streams)], []),
        f"drafts/{streams}": ("delta_decode", drafts, []),
        f"replay/{streams}": ("delta_replay", drafts, []),
        **{f"prefill/{tokens}": ("delta_prefill", [], [Run(tokens, 0, 0)]) for tokens in (96, size.chunk)},
    }
    for name, (operation, decodes, chunks) in steps.items():
        batch = state_batch(decodes, chunks, device=target.device)
        widths = shapes.value_width, shapes.channels + shapes.value_width, 2 * shapes.value_heads
        arguments = *(random.normal(len(batch.saves), width) for width in widths), weights, states.layer(0), batch
        if operation == "delta_replay":
            arguments = states, batch, torch.full_like(batch.tentative, _DRAFT_ROWS - 1)
        kernel = None
        for candidate in OPERATIONS[operation].candidates_for(target):
            if not candidate.unavailable:
                kernel = candidate.load(kernel)  # the first one is the next one's fallback
                seconds = device_seconds(partial(kernel, *arguments), size.device)
                moved = len(decodes) * states.matrices[0, 0].nbytes * (1 if name.startswith("drafts") else 2)
                rate = {"bytes_per_s": moved / seconds} if decodes else {}
                yield f"{name}/{candidate.name}", {"seconds": seconds, **rate}
