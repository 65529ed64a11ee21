"""The first token of a clip that has grown by one frame pair, and of a window that has slid by one."""

import time

import numpy as np
from PIL import Image

from benchmarks.gpu_check.answers import equal_but_for_ties, of_output
from benchmarks.gpu_check.probed_llm import GREEDY, ProbedLLM, full_size_llm
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results
from vl_engine import RequestOutput, SamplingParams
from vl_engine.sampling_params import MAX_LOGPROBS

PAIRS = 30
_FRAME_SIZES = {"cuda": (644, 364), "cpu": (56, 56)}  # 299 tokens a pair, and 4
_UNCACHED_TOKENS = 48  # of the shorter clip's prompt: the text after the clip, and part of a page
_PARAMS = SamplingParams(**GREEDY, max_tokens=1, logprobs=MAX_LOGPROBS)


def run(size: Size) -> Results:
    llm, (width, height), random = full_size_llm(size), _FRAME_SIZES[size.device], np.random.default_rng(0)
    frames = [
        Image.fromarray(each) for each in random.integers(256, size=(2 * PAIRS + 2, height, width, 3), dtype="u1")
    ]
    for name, later in ("grown_clip", frames), ("sliding_window", frames[2:]):
        earlier, _ = _first_token(llm, frames[:-2], name)
        warm, warm_s = _first_token(llm, later, name)
        cold, cold_s = _first_token(llm, later, f"{name}, unseen")
        result = equal_but_for_ties([of_output(warm)], [of_output(cold)], llm.info.dtype)
        if name == "grown_clip":
            result["ok"] &= warm.num_cached_tokens > len(earlier.prompt_token_ids) - _UNCACHED_TOKENS
        yield name, result | {"seconds": warm_s, "uncached_s": cold_s, "cached_tokens": warm.num_cached_tokens}


def _first_token(llm: ProbedLLM, frames: list[Image.Image], salt: str) -> tuple[RequestOutput, float]:
    """Its seconds include hashing and resizing the frames."""
    messages = [{"role": "user", "content": [{"type": "video", "video": frames}, {"type": "text", "text": "Hi"}]}]
    started = time.perf_counter()
    (result,) = llm.chat(messages, _PARAMS, use_tqdm=False, cache_salt=salt)
    return result, time.perf_counter() - started
