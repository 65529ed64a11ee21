"""An `LLM` whose rank carries the probe, and made-up requests for it."""

import math
import os
import queue
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from multiprocessing.connection import Client
from typing import Any, TypeVar

import torch

from benchmarks.gpu_check.answers import TokenSteps
from benchmarks.gpu_check.probe import SOCKET, RankProbe
from benchmarks.gpu_check.sizes import Size
from vl_engine import LLM, SamplingParams
from vl_engine.client import supervisor
from vl_engine.models.qwen.config import MERGE_SIZE, PATCHES_PER_TOKEN
from vl_engine.protocol.request import Choice, Grid, Media, Prompt, Request, Span, Update
from vl_engine.sampling_params import resolve

T = TypeVar("T")

GREEDY = {"temperature": 0.0, "repetition_penalty": 1.0}
_INSTALL_PROBE = "import gc; gc.disable(); from benchmarks.gpu_check import probe; probe.install(); "
_RANK_PROGRAM = supervisor._PROGRAM


@dataclass(frozen=True)
class ResizedPixels:
    """Made once in the engine's own process, so that neither decoding nor their transport to it is timed."""

    height: int
    width: int

    def load(self) -> torch.Tensor:
        return _noise(self.height, self.width)


@cache
def _noise(height: int, width: int) -> torch.Tensor:
    return torch.randint(256, (1, height, width, 3), dtype=torch.uint8).permute(0, 3, 1, 2)


class ProbedLLM(LLM):
    def __init__(self, model: object, size: Size, **settings: Any) -> None:
        supervisor._PROGRAM = _INSTALL_PROBE + _RANK_PROGRAM
        started = time.perf_counter()
        overlap = True if size.device == "cpu" else None  # a GPU has it by default
        super().__init__(str(model), device=size.device, async_scheduling=overlap, **settings)
        self.start_s, self.info = time.perf_counter() - started, self._engine.info
        self._probe = Client(str(self._engine._supervisor._folder / SOCKET), "AF_UNIX")
        self._request_ids, self._random = count(), random.Random(0)
        self.findings = self.in_rank(RankProbe.startup_findings)

    def in_rank(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function(probe, *arguments)` in rank 0. It must be importable, and end before the stall time-out."""
        self._probe.send((function, arguments))
        return self._probe.recv()

    def replays(self) -> Counter[str]:
        """How often each kind of graph was replayed since the last call."""
        steps, vision = self.in_rank(RankProbe.take_log)
        loads = (step.load for step in steps if step.replayed)
        kinds = ("decode" if decodes == tokens else "mixed" if decodes else "prefill" for decodes, tokens in loads)
        return Counter(kinds) + Counter(vision=vision)

    def text(self, tokens: int) -> Prompt:
        return Prompt(self._random.choices(range(256), k=tokens))

    def image(self, rows: int, columns: int) -> Prompt:
        """A picture of so many patches that no cache has seen."""
        vision = self._engine.checkpoint.config.vision
        grid, height, width = Grid(1, rows, columns), rows * vision.patch_size, columns * vision.patch_size
        media = Media(self._random.randbytes(32), "image", grid, (width, height), ResizedPixels(height, width))
        media = replace(media, patch_weight=vision.patch_weight(grid))
        return Prompt([1, *[self._engine.checkpoint.config.image_token_id] * grid.tokens, 2], (Span(1, media),))

    def largest_image(self) -> Prompt:
        """Wider than the warm-up's, so that its layout is not cached."""
        tokens = self.findings.limits.image_patches // PATCHES_PER_TOKEN
        rows = next(rows for rows in range(math.isqrt(tokens) // 2, 0, -1) if tokens % rows == 0)
        return self.image(rows * MERGE_SIZE, tokens // rows * MERGE_SIZE)

    def updates(self, prompts: Sequence[Prompt], output: int, **options: Any) -> Iterator[tuple[float, int, Update]]:
        """Submits the prompts at once. Yields each update, after the seconds to its delivery and its prompt's index.

        Options that are not given are the checkpoint's. Only a prompt with a salt finds pages in the prefix cache.
        """
        delivered: queue.SimpleQueue = queue.SimpleQueue()
        requests = [self._request(prompt, output, options) for prompt in prompts]
        started = time.perf_counter()
        for index, request in enumerate(requests):
            self._engine.submit(
                request, lambda update, index=index: delivered.put((time.perf_counter() - started, index, update))
            )
        running = len(prompts)
        while running:
            seconds, index, update = delivered.get()
            if isinstance(update, Exception):
                raise update
            running -= update.finish_reason is not None
            yield seconds, index, update

    def answers(self, prompts: Sequence[Prompt], output: int, **options: Any) -> list[TokenSteps]:
        """The prompts start in the same step, as far as its budget allows."""
        self.in_rank(RankProbe.await_requests, len(prompts))
        answers: list[TokenSteps] = [[] for _ in prompts]
        for _, index, update in self.updates(prompts, output, **options):
            answers[index].append((update.token_ids[0], dict(update.logprobs[0].top) if update.logprobs else {}))
        return answers

    @contextmanager
    def beside_a_decode(self) -> Iterator[None]:
        """Meanwhile one sequence is decoding, so every prefill is part of a mixed step."""
        delivered: queue.SimpleQueue = queue.SimpleQueue()
        request = self._request(self.text(4), self.info.max_model_len, GREEDY)
        self._engine.submit(request, delivered.put)
        try:
            if isinstance(first := delivered.get(), Exception):
                raise first
            yield
        finally:
            self._engine.abort(request.id)

    def _request(self, prompt: Prompt, output: int, options: dict[str, Any]) -> Request:
        checkpoint, number = self._engine.checkpoint, next(self._request_ids)
        params = SamplingParams(**options, max_tokens=output, ignore_eos=True)
        room = self.info.max_model_len - len(prompt.token_ids)
        params = resolve(params, checkpoint.sampling_defaults, checkpoint.config.vocab_size, room)
        return Request(
            f"check {number}", replace(prompt, salt=prompt.salt or os.urandom(8)), params, (Choice(0, number),)
        )


@cache
def full_size_llm(size: Size) -> ProbedLLM:
    """The 7B's shape with dummy weights, for the stages of one process. It takes the card until that process ends."""
    return ProbedLLM(size.write_checkpoint(tempfile.mkdtemp()), size, load_format="dummy", max_num_seqs=size.max_seqs)
