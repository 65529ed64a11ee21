"""Embeddings and scores against transformers, and the rates of a model with Qwen3-VL-Embedding-8B's shape."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.gpu_check.qwen3 import QWEN3_8B
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results, independently
from testbed.standins import cached, picture, qwen3
from testbed.standins.pooling import PoolingOracle, as_embedding_model, as_reranker
from vl_engine import LLM

_TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}  # of a score, or of each value of a unit vector
_ROUNDS, _DOCUMENTS = 3, 32


def run(size: Size) -> Results:
    yield from independently(parity=_parity(size), rates=_rates(size))


def _parity(size: Size) -> Results:
    """The short prompts fit a graph, and the large image takes several eager steps."""
    base, scratch = cached(qwen3.tiny_qwen3), Path(tempfile.mkdtemp())
    embedder, reranker = as_embedding_model(base, scratch / "a"), as_reranker(base, scratch / "b")
    items = [{"text": "Hello"}, {"image": picture(1, 96, 64), "text": "What is it?"}, {"image": picture(2, 640, 480)}]
    embedding, reranking = PoolingOracle(embedder), PoolingOracle(reranker)
    vectors, scores = (
        [embedding.embed(each)[1] for each in items],
        [reranking.score(items[1], each)[1] for each in items],
    )
    for dtype in _TOLERANCES if size.device == "cuda" else ("float32",):
        settings = {"device": size.device, "dtype": dtype, "max_num_seqs": 8, "max_num_batched_tokens": 256}
        with LLM(str(embedder), kv_cache_memory_bytes=2**28, **settings) as llm:
            ours = [llm.embed(each, use_tqdm=False)[0].outputs.embedding for each in items]
        error = float(np.abs(np.subtract(ours, vectors)).max())
        yield f"{dtype}_vectors", {"ok": error < _TOLERANCES[dtype], "max_error": error}
        with LLM(str(reranker), kv_cache_memory_bytes=2**28, **settings) as llm:
            ours = [each.outputs.score for each in llm.score(items[1], items, use_tqdm=False)]
        error = float(np.abs(np.subtract(ours, scores)).max())
        yield f"{dtype}_scores", {"ok": error < _TOLERANCES[dtype], "max_error": error}


def _rates(size: Size) -> Results:
    """With dummy weights. Every round has pictures of its own, so no cache helps."""
    on_gpu = size.device == "cuda"
    shapes = QWEN3_8B._asdict() if on_gpu else {}
    folder = qwen3.tiny_qwen3(tempfile.mkdtemp(), dtype="bfloat16", weights=False, **shapes)
    page, count = ((1184, 1536), 32) if on_gpu else ((96, 128), 2)  # 1,776 tokens: a page at Qwen's own limit
    with LLM(str(folder), runner="pooling", load_format="dummy", device=size.device, max_model_len=4096) as llm:
        pages = [[picture(turn * count + each, *page) for each in range(count)] for turn in range(1 + _ROUNDS)]
        seconds = _median_seconds(lambda turn: llm.embed(pages[turn], use_tqdm=False))
        yield "8b/pages", {"pages_a_second": count / seconds}
    overrides = {"classifier_from_token": ["a", "b"]}
    settings = {"load_format": "dummy", "device": size.device, "max_model_len": 4096, "hf_overrides": overrides}
    with LLM(str(folder), convert="classify", **settings) as llm:
        documents = [f"Document {number} tells of the quick brown fox." for number in range(_DOCUMENTS)]
        yield "8b/rerank", {"seconds": _median_seconds(lambda i: llm.score(pages[i][0], documents, use_tqdm=False))}


def _median_seconds(call: Callable[[int], object]) -> float:
    """The first call warms up."""
    times = []
    for turn in range(1 + _ROUNDS):
        start = time.perf_counter()
        call(turn)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
