"""One image's resize on this machine's cores: spread over threads, and on one."""

from functools import partial
from unittest import mock

import numpy as np

from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results
from benchmarks.gpu_check.timing import device_seconds
from vl_engine.inputs.media import bands
from vl_engine.inputs.media.pixels import resized
from vl_engine.protocol.request import Resize

PLANS = {"qwen": Resize((1932, 1092)), "idefics3": Resize((2048, 1536), "lanczos", via=(2048, 1152))}


def run(size: Size) -> Results:
    pixels = np.random.default_rng(0).integers(256, size=(1080, 1920, 4), dtype=np.uint8)  # as JPEGs are decoded
    for family, plan in PLANS.items():
        resize = partial(resized, pixels, plan)
        with mock.patch.object(bands, "_MOST_THREADS", 1):
            expected, one_thread_s = resize(), device_seconds(resize, "cpu")
        times = {"spread_s": device_seconds(resize, "cpu"), "one_thread_s": one_thread_s}
        yield f"{family}_1080p", {"ok": np.array_equal(resize(), expected), **times}
