"""The first token of a clip that has grown by one frame pair, and of a window that has slid by one."""

import time

import numpy as np
from PIL import Image

from benchmarks.gpu_check.answers import TokenSteps, equal_but_for_ties
from benchmarks.gpu_check.probed_llm import GREEDY, ProbedLLM, full_size_llm
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results
from vl_engine import SamplingParams
from vl_engine.sampling_params import MAX_LOGPROBS

PAIRS = 30
_FRAME_SIZES = {"cuda": (644, 364), "cpu": (56, 56)}  # 299 tokens a pair, and 4
_PARAMS = SamplingParams(**GREEDY, max_tokens=1, logprobs=MAX_LOGPROBS)


def run(size: Size) -> Results:
    llm, (width, height), random = full_size_llm(size), _FRAME_SIZES[size.device], np.random.default_rng(0)
    frames = [
        Image.fromarray(each) for each in random.integers(256, size=(2 * PAIRS + 2, height, width, 3), dtype="u1")
    ]
    for name, later in ("grown_clip", frames), ("sliding_window", frames[2:]):
        _first_token(llm, frames[:-2], name)
        warm, warm_s, cached_tokens = _first_token(llm, later, name)
        cold, cold_s, _ = _first_token(llm, later, f"{name}, unseen")
        result = equal_but_for_ties([warm], [cold], llm.info.dtype)
        result["ok"] &= cached_tokens > 2 * PAIRS or name == "sliding_window"
        yield name, result | {"seconds": warm_s, "uncached_s": cold_s, "cached_tokens": cached_tokens}


def _first_token(llm: ProbedLLM, frames: list[Image.Image], salt: str) -> tuple[TokenSteps, float, int]:
    """Its seconds include hashing and resizing the frames."""
    messages = [{"role": "user", "content": [{"type": "video", "video": frames}, {"type": "text", "text": "Hello"}]}]
    started = time.perf_counter()
    (result,) = llm.chat(messages, _PARAMS, use_tqdm=False, cache_salt=salt)
    seconds, (answer,) = time.perf_counter() - started, result.outputs
    top = {token: entry.logprob for token, entry in answer.logprobs[0].items()}
    return [(answer.token_ids[0], top)], seconds, result.num_cached_tokens
