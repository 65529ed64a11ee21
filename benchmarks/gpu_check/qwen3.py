"""Qwen3-VL: a model with the 8B's heads against transformers, and the whole 8B's start, peak memory and speed."""

import statistics
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_check import answers, memory, parity
from benchmarks.gpu_check.engine import REPEATS, time_per_token
from benchmarks.gpu_check.probe import RankProbe
from benchmarks.gpu_check.probed_llm import GREEDY, ProbedLLM
from benchmarks.gpu_check.self_test import start_report
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results, independently
from testbed.standins import Oracle, qwen3


class Qwen3Shapes(NamedTuple):
    """Keys of `text_config` and of `vision_config`, which replace the tiny stand-in's."""

    text: dict[str, Any]
    vision: dict[str, Any]


_HEADS = Qwen3Shapes(
    {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, **qwen3.PUBLISHED_ROPE},
    {"hidden_size": 1152, "num_heads": 16, "num_position_embeddings": 2304},
)
QWEN3_8B = Qwen3Shapes(
    _HEADS.text
    | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}
    | {"vocab_size": 151936, "max_position_embeddings": 262144},
    _HEADS.vision | {"depth": 27, "intermediate_size": 4304, "deepstack_visual_indexes": [8, 16, 24]},
)
_TOY = Qwen3Shapes({"max_position_embeddings": 1024}, {})


def run(size: Size) -> Results:
    on_gpu = size.device == "cuda"
    folder = qwen3.tiny_qwen3(tempfile.mkdtemp(), dtype="bfloat16", **(_HEADS if on_gpu else _TOY)._asdict())
    yield from independently(parity=check_parity(str(folder), size))
    if on_gpu:  # at toy size, the model above stands in for the 8B
        folder = qwen3.tiny_qwen3(tempfile.mkdtemp(), dtype="bfloat16", weights=False, **QWEN3_8B._asdict())
    yield from measure_full_size("8b", str(folder), size, image=(68, 120) if on_gpu else size.image)


def check_parity(folder: str, size: Size, dtypes: tuple[str, ...] = ("float32", "bfloat16")) -> Results:
    """DeepStack is dropped silently by a graph that lacks its buffer, so graphs must have been replayed."""
    oracle = Oracle(folder)
    exact = parity.references(oracle)
    oracle.model = type(oracle.model).from_pretrained(folder, dtype=torch.bfloat16)
    theirs = answers.rms_error(parity.references(oracle, parity.TOP), exact)
    for dtype in dtypes if size.device == "cuda" else ("float32",):
        with ProbedLLM(folder, size, dtype=dtype, max_num_seqs=8, kv_cache_memory_bytes=2**30) as llm:
            yield f"{dtype}_start", start_report(llm)
            for name, graphs in ("eager", False), ("graphs", True):
                llm.in_rank(RankProbe.use_graphs, graphs)
                ours, replays = parity.chat(llm, name, **GREEDY), llm.replays()
                if dtype == "float32":
                    result = answers.equal(ours, exact)
                else:
                    error = answers.rms_error(ours, exact)
                    result = {"ok": error <= parity.BFLOAT16_RATIO * theirs, "rms_error": error, "transformers": theirs}
                result["ok"] &= (replays["mixed"] > 0) == graphs
                yield f"{dtype}_{name}_against_transformers", result | {"replays": replays}


def measure_full_size(
    model: str, folder: str, size: Size, image: tuple[int, int], more: Callable[[ProbedLLM], Results] | None = None
) -> Results:
    """`image` is in rows and columns of patches. The context is cut, as a prompt of full length is run."""
    context = size.model.max_positions
    # An image may take half of it, which at full size is Qwen3's own limit.
    limits = {"max_model_len": context, "mm_processor_kwargs": {"max_pixels": context // 2 * 32**2}}
    with ProbedLLM(folder, size, load_format="dummy", max_num_seqs=size.max_seqs, **limits) as llm:
        yield f"{model}/start", start_report(llm)
        yield from ((f"{model}/{name}", result) for name, result in memory.measure(llm))
        yield f"{model}/time_per_token", {"seconds": time_per_token(llm, size.single)}
        firsts = [next(llm.updates([llm.image(*image)], 1))[0] for _ in range(1 + REPEATS)]
        yield f"{model}/image_first_token", {"seconds": statistics.median(firsts[1:])}
        yield from ((f"{model}/{name}", result) for name, result in (more(llm) if more else ()))
