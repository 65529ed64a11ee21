"""Runs made-up work on every rank, so that no user waits for a compiler or is the first to run out of memory."""

import itertools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vl_engine.core.loop import EngineCore
from vl_engine.errors import StartupError
from vl_engine.planning.limits import EngineLimits
from vl_engine.planning.sampler_memory import scored_rows
from vl_engine.protocol.messages import Failed, StepOutput, Submit
from vl_engine.protocol.request import Choice, Media, Prompt, Request, Span
from vl_engine.protocol.step import EncoderBatch, EncoderItem, StepPlan
from vl_engine.sampling_params import SamplingParams, resolve
from vl_engine.scheduler.drafts.proposer import StepCost
from vl_engine.scheduler.sequence import Sequence
from vl_engine.worker.executor import Executor

_NEW_TOKENS = 3
# Rows and columns of tokens: one window; a few ragged ones; and enough for whichever kernel serves whole images.
_SAMPLE_SHAPES = ((2, 2), (5, 9), (24, 24))
_OPTIONS = (
    SamplingParams(temperature=0, repetition_penalty=1.05, ignore_eos=True),
    SamplingParams(top_p=0.9, frequency_penalty=0.1, logprobs=1, ignore_eos=True),
    SamplingParams(top_k=20, min_p=0.1, min_tokens=_NEW_TOKENS),
)
_TIMED_SIDES = (2, 8, 16, 32, 64)  # of square images, in tokens. The first only pays for what happens once
_LONG_ENOUGH_S = 0.1  # in a prefill of this length, the fixed cost of a step no longer misleads
_seq_ids = itertools.count(2**62)  # the sampler outlives the warm-up, and tells sequences apart by these


@dataclass(frozen=True)
class _GreyImage:
    height: int
    width: int

    def load(self) -> Tensor:
        return torch.full((1, 3, self.height, self.width), 128, dtype=torch.uint8)


@dataclass
class _FixedDrafts:
    """A `Proposer` that fills a step's rows of logits."""

    tokens: int = 0

    def propose(self, running: list[Sequence], cost: StepCost) -> dict[Sequence, list[int]]:
        return {sequence: [0] * self.tokens for sequence in running}

    def worth_waiting(self, running: list[Sequence], cost: StepCost) -> bool:
        return bool(self.tokens)

    def end(self, sequence: Sequence, trusted: bool) -> None:
        pass


def warm_up(make_core: Callable[..., EngineCore], limits: EngineLimits) -> bool:
    """Returns False if memory ran out, and raises StartupError for any other failure. Leaves the ranks as they were."""
    failures: list[Failed] = []
    drafts = _FixedDrafts()
    core = make_core(lambda output: failures.append(output) if isinstance(output, Failed) else None, proposer=drafts)
    fitted = _run_largest_batches(core, drafts, limits)
    if fitted and not failures:
        run_sample_requests(core, limits)
    if not fitted or core.counters.out_of_memory:
        return False
    if failures:
        raise StartupError(f"A request of the warm-up failed: {failures[0].error}")
    return True


def _run_largest_batches(core: EngineCore, drafts: _FixedDrafts, limits: EngineLimits) -> bool:
    """The worst that the settings allow: the largest step, beside a full embedding cache and a half-encoded batch."""
    executor, depth = core.executor, core.executor.model.config.vision.depth
    items, pixels = _largest_encoder_batch(executor, limits)
    own_bytes = (
        items[0].tokens + sum({item.key: item.tokens for item in items}.values())
    ) * limits.embedding_token_bytes
    if not executor.reserve(max(limits.embedding_bytes - own_bytes, 0)):
        return False
    if depth > 1 and not _encode(executor, EncoderBatch(items, range(1), pixels)):
        return False
    length = min(limits.step_tokens // limits.max_seqs, limits.max_model_len - 1)
    prompts = [Prompt([0] * length, salt=b"warm-up %d" % number) for number in range(limits.max_seqs)]
    _answer(core, ((prompt, _OPTIONS[1]) for prompt in prompts), new_tokens=1)
    _answer(core, [(Prompt([0] * min(limits.step_tokens, limits.max_model_len - 1)), _OPTIONS[1])], new_tokens=1)
    if draft_tokens := math.ceil(limits.max_logits / limits.max_seqs) - 1:
        drafts.tokens = draft_tokens
        new_tokens = min(draft_tokens + 2, limits.max_model_len - 1)
        _answer(core, [(Prompt([0]), replace(_OPTIONS[1], max_tokens=None))] * limits.max_seqs, new_tokens)
        drafts.tokens = 0
    scored = Prompt([0] * min(scored_rows(limits.max_seqs) + 1, limits.max_model_len - 1))
    _answer(core, [(scored, SamplingParams(prompt_logprobs=1))], new_tokens=1)
    if not _encode(executor, EncoderBatch(items, range(min(depth - 1, 1), depth), pixels)):
        return False
    executor.execute(StepPlan(dropped_embeddings=list(pixels)))
    return executor.reserve(0)


def run_sample_requests(core: EngineCore, limits: EngineLimits) -> None:
    """Each kind of image, of step and of sampling, from a request's arrival to its last token."""
    room = limits.max_model_len - _NEW_TOKENS
    images = [_grey_image(core, *shape) for shape in _SAMPLE_SHAPES]
    images = [image for image in images if image.grid.patches <= limits.encoder_patches]
    prompts = [Prompt([0] * image.grid.tokens, (Span(0, image),)) for image in images]
    prompts.append(Prompt([0] * min(limits.step_tokens, room)))
    for request in zip((each for each in prompts if 0 < len(each.token_ids) <= room), itertools.cycle(_OPTIONS)):
        _answer(core, [request], _NEW_TOKENS)
    for image in images:
        core.scheduler.embeddings.discard(image.key)
    core.step()


def measure_rates(make_core: Callable[..., EngineCore], limits: EngineLimits) -> tuple[float, float, float] | None:
    """The seconds of a step, of a prompt token and of a patch, so that admission judges the first requests rightly.

    It answers ever larger images until one takes long enough. None if the settings allow none of them.
    """
    steps: list[tuple[StepOutput, float]] = []
    core = make_core(lambda out: steps.append((out, time.perf_counter())) if isinstance(out, StepOutput) else None)
    rates, pools = None, core.executor.model.config.pooling is not None
    for side in _TIMED_SIDES:
        image = _grey_image(core, side, side)
        grid = image.grid
        if grid.patches > limits.image_patches or grid.tokens + _NEW_TOKENS > limits.max_model_len:
            break
        steps.clear()
        _answer(core, [(Prompt([0] * grid.tokens, (Span(0, image),)), _OPTIONS[0])], _NEW_TOKENS)
        core.scheduler.embeddings.discard(image.key)
        for _ in range(_NEW_TOKENS - 1 if pools else 0):  # prompts of one token stand in for decodes
            _answer(core, [(Prompt([0]), _OPTIONS[0])], 0)
        if len(steps) < _NEW_TOKENS:
            raise StartupError("A request of the warm-up failed.")
        first, step_s = steps[0][0], steps[-1][1] - steps[-2][1]
        timings = (first.pooled[0].report if pools else first.reports[0]).timings
        if side > _TIMED_SIDES[0]:
            prefill_s = max(timings.prefill - step_s, timings.prefill / 2)
            rates = step_s, prefill_s / grid.tokens, timings.encoder / image.weighted_patches
            if timings.encoder + timings.prefill > _LONG_ENOUGH_S:
                break
    core.step()
    return rates


def _grey_image(core: EngineCore, rows: int, columns: int) -> Media:
    vision = core.executor.model.config.vision
    width, height = size = vision.frame_size(rows, columns)
    key, grid = b"grey %d %d" % (rows, columns), vision.grid(1, size)
    return Media(key, "image", grid, size, _GreyImage(height, width), patch_weight=vision.patch_weight(grid))


def _largest_encoder_batch(executor: Executor, limits: EngineLimits) -> tuple[list[EncoderItem], dict[bytes, Tensor]]:
    """A full batch of the largest images, for every rank that encodes. Those of one size share a cache entry."""
    vision, items, pixels = executor.model.config.vision, [], {}
    largest = limits.image_patches // vision.token_patches
    whole, rest = divmod(limits.encoder_patches // vision.token_patches, largest)
    for tokens in [largest] * whole + ([rest] if rest and not vision.tile_size else []):
        key, rows = (
            b"warm-up %d" % tokens,
            next(rows for rows in range(math.isqrt(tokens), 0, -1) if tokens % rows == 0),
        )
        width, height = vision.frame_size(rows, tokens // rows)
        pixels[key] = torch.full((1, height, width, 3), 128, dtype=torch.uint8)
        items += [EncoderItem(key, tokens, rank) for rank in range(executor.encoders)]
    return items, pixels


def _encode(executor: Executor, batch: EncoderBatch) -> bool:
    executor.execute(StepPlan(encoder=batch))
    return executor.finish().encoded


def _answer(core: EngineCore, requests: Iterable[tuple[Prompt, SamplingParams]], new_tokens: int) -> None:
    for prompt, options in requests:
        if core.executor.model.config.pooling:
            options, new_tokens = SamplingParams(), 0
        params = resolve(options, {}, vocab_size=1, room=new_tokens)
        core.post(Submit(Request("warm-up", prompt, params, (Choice(0, 0),)), (next(_seq_ids),)))
    while core.busy:
        if not core.step():
            core.wait(0.01)
