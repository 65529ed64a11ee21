"""The demo model answers about pictures through `LLM`, on the tuned path, as transformers does."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from benchmarks.gpu_check import answers
from benchmarks.gpu_check.probed_llm import GREEDY, ProbedLLM
from benchmarks.gpu_check.self_test import start_report
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results, independently
from testbed.standins import Oracle, Reference
from vl_engine import SamplingParams
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.demo.drawings import example

TOKENS = 16
GRAPH_KINDS = ("decode", "mixed", "vision")
# The engines start at once, so none may size its cache by the memory that is free.
_SMALL = {"kv_cache_memory_bytes": 2**26, "mm_embedding_cache_bytes": 2**24}


def run(size: Size) -> Results:
    with ThreadPoolExecutor() as pool:  # most of a first start is compilation, on one core
        starts = {dtype: pool.submit(ProbedLLM, "demo", size, dtype=dtype, **_SMALL) for dtype in size.demo_dtypes}
        oracle = Oracle(Checkpoint("demo").folder)
        references = [oracle.answer(messages, TOKENS) for messages in _conversations()]
        yield from independently(**{dtype: _check(dtype, start, references) for dtype, start in starts.items()})


def _check(name: str, start: Future[ProbedLLM], references: list[Reference]) -> Results:
    params = SamplingParams(**GREEDY, max_tokens=TOKENS, logprobs=5)
    with start.result() as llm:
        yield f"{name}/start", start_report(llm)
        with llm.beside_a_decode():
            outputs = [llm.chat(messages, params, use_tqdm=False)[0] for messages in _conversations()]
        replays = llm.replays()
    yield f"{name}/replays", {"ok": all(replays[kind] for kind in GRAPH_KINDS), **replays}

    texts = {"ours": [each.outputs[0].text for each in outputs], "transformers": [each.text for each in references]}
    ours, theirs = list(map(answers.of_output, outputs)), list(map(answers.of_reference, references))
    result = answers.equal(ours, theirs)
    if llm.info.dtype != "float32":  # a trained model's tokens survive the rounding, and its logprobs do not
        result["ok"] = result["same_tokens"]
    yield f"{name}/against_transformers", result | texts


def _conversations() -> list[list[dict[str, Any]]]:
    questions = [example(7, "colour", (112, 112)), example(8, "shape"), example(9, "count")]
    contents = (
        [{"type": "image", "image": each.drawings[0].image()}, {"type": "text", "text": each.question}]
        for each in questions
    )
    return [[{"role": "user", "content": content}] for content in contents]
