"""The host's time for one decode step on a GPU's code path, with the device's work left out.

    python -m benchmarks.host_time

Included: the real loop, overlapped and filling the graphs' buffers (scheduler, input arrays, staging of uploads,
bookkeeping, pickling of the output), the sampler with its Triton launchers, and Triton's own Python for each launch
(binding arguments, its cache key and its check of globals).

Left out: what needs a driver. That is the CUDA calls behind each launch, copy, event and graph replay, and the launcher
that Triton wraps around its call. The decoder returns at once, and no kernel is compiled or run.
"""

import argparse
import pickle
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from benchmarks.machine import describe_machine
from testbed.harness import Harness
from testbed.standins import cached, tiny
from vl_engine import SamplingParams
from vl_engine.core.loop import EngineCore
from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.protocol.request import Prompt
from vl_engine.worker.sampling.sampler import Sampler
from vl_kernels.gpu import sampling

PROMPT_TOKENS = 100
STEPS = 320
MAX_MODEL_LEN = 512
WORKLOADS = {
    "greedy": {"temperature": 0},
    "the 7B's defaults": {"temperature": 1e-6, "repetition_penalty": 1.05},
    "top-p and penalty": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05},
}


class AbsentDecoder:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def __call__(self, batch: ForwardBatch) -> Tensor:
        return batch.select_logits_rows(batch.input_ids)

    def lm_head(self, hidden: Tensor, adapters: None) -> Tensor:
        return torch.empty(len(hidden), self._vocab_size)


class AbsentKernel:
    """Stands in for a compiled Triton kernel. The one that picks tokens gives the loop valid tokens to read."""

    function = packed_metadata = None

    def __init__(self, source, **_) -> None:
        self._picks_tokens = source.name == "_pick_tokens"

    def launch_metadata(self, *_) -> None:
        return None

    def run(self, *arguments) -> None:
        if self._picks_tokens:
            tokens, finite = arguments[9:11]  # after the grid, the stream, the function, its metadata and two hooks
            tokens.fill_(300)  # Python would not have to allocate an integer below 257
            finite.fill_(True)


@contextmanager
def absent_gpu() -> Iterator[None]:
    """Lets Triton go through each launch as far as its compiled kernel."""
    driver = SimpleNamespace(
        get_current_device=lambda: "absent",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch("triton.compiler.compile", AbsentKernel),
    ):
        yield


def absent_graph(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Like a CUDA graph, its replay runs none of the captured Python."""
    output = run()
    return lambda: output


def decoding_core(requests: int, options: dict) -> EngineCore:
    """A core whose requests have all been prefilled. Call it, and step the core, under `absent_gpu`."""
    settings = {"max_num_seqs": requests, "async_scheduling": True, "max_model_len": MAX_MODEL_LEN}
    harness = Harness(cached(tiny), pages=32 * requests, **settings)
    model, core = harness.model, harness.core
    vocab_size = model.config.vocab_size
    object.__setattr__(model, "decoder", AbsentDecoder(vocab_size))
    harness.worker.model_runner.capture_graphs(absent_graph)
    harness.worker.sampler = Sampler(sampling.KERNELS, model.copier, vocab_size, requests, MAX_MODEL_LEN)
    core._send = pickle.dumps
    for number in range(requests):
        tokens = random.Random(number).choices(range(vocab_size), k=PROMPT_TOKENS)
        harness.submit(Prompt(tokens), SamplingParams(max_tokens=None, ignore_eos=True, **options))
    while core.counters.prompt_tokens < requests * PROMPT_TOKENS:
        harness.step()
    return core


@torch.inference_mode()
def step_seconds(requests: int, options: dict) -> list[float]:
    seconds = []
    with absent_gpu():
        core = decoding_core(requests, options)
        for _ in range(STEPS):
            started = time.perf_counter()
            core.step()
            seconds.append(time.perf_counter() - started)
    assert len(core.scheduler.running) == requests
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16, 64, 128, 256, 512])
    counts = parser.parse_args().requests
    torch.set_num_threads(1)
    print(describe_machine())
    for name, options in WORKLOADS.items():
        for requests in counts:
            seconds = step_seconds(requests, options)
            mean, median = statistics.mean(seconds) * 1e3, statistics.median(seconds) * 1e3
            print(f"{name:>18}, {requests:3} requests: mean {mean:.2f} ms, median {median:.2f} ms")


if __name__ == "__main__":
    main()
