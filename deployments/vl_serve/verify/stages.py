"""Compares what each side made of one conversation, and tells rounding from a fault."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from vl_engine.protocol.logprobs import Logprobs

# In float32. In a narrower type, the allowance is a multiple of the error that transformers itself makes in that type.
LOGPROB_TOLERANCE = 1e-3
EMBEDDING_TOLERANCE = 1e-3  # relative
ROUNDING_MULTIPLE = 4
PIXEL_TOLERANCE = 0.01  # levels of 255: only the rounding of the normalisation

Decode = Callable[[list[int]], str]


@dataclass(frozen=True)
class Inputs:
    """What goes into the model."""

    token_ids: list[int]
    pixels: list[Tensor]  # of each image or video: normalised, [frames, 3, height, width]
    positions: Tensor  # [3, tokens]


@dataclass(frozen=True)
class EngineAnswer:
    """The engine's greedy answer."""

    token_ids: list[int]
    logprobs: list[Logprobs]


@dataclass(frozen=True)
class Outputs:
    """transformers' results, when it is made to give our answer."""

    embeddings: list[Tensor]  # of each image or video: [tokens, the encoder's outputs x width]
    logprobs: Tensor  # [answer tokens, vocabulary]


@dataclass(frozen=True)
class Finding:
    stage: str
    verdict: Literal["same", "near-tie", "DIFFERS"]
    detail: str


def compare_inputs(ours: Inputs, theirs: Inputs, levels: float, decode: Decode) -> Iterator[Finding]:
    """Read no further than the first that differs. `levels` is the size of a normalised unit, in levels of 255."""
    yield _token_ids(ours, theirs, decode)
    if ours.pixels:
        yield _pixels(ours.pixels, theirs.pixels, levels)
    wrong = (ours.positions != theirs.positions).any(0).nonzero().flatten().tolist()
    if wrong:
        mine, other = (tuple(side.positions[:, wrong[0]].tolist()) for side in (ours, theirs))
        yield Finding("positions", "DIFFERS", f"token {wrong[0]} is at {mine} here and at {other} in transformers")
    else:
        yield Finding("positions", "same", f"up to {int(ours.positions.max())}")


def compare_outputs(
    embeddings: list[Tensor], answer: EngineAnswer, theirs: Outputs, exact: Outputs, decode: Decode
) -> Iterator[Finding]:
    """`theirs` was computed in our type, and `exact` in float32."""
    if embeddings:
        yield compare_embeddings(embeddings, theirs.embeddings, exact.embeddings)
    yield _logits(answer, theirs.logprobs, exact.logprobs, decode)


def _token_ids(ours: Inputs, theirs: Inputs, decode: Decode) -> Finding:
    if ours.token_ids == theirs.token_ids:
        return Finding("token ids", "same", f"{len(ours.token_ids)} tokens")
    pairs = zip([*ours.token_ids, None], [*theirs.token_ids, None], strict=False)
    at = next(index for index, (mine, other) in enumerate(pairs) if mine != other)
    mine, other = ([decode([token]) for token in side.token_ids[at : at + 4]] for side in (ours, theirs))
    detail = f"from token {at}, {mine} here and {other} in transformers"
    return Finding("token ids", "DIFFERS", "; ".join(filter(None, (detail, _resizing(ours.pixels, theirs.pixels)))))


def _resizing(ours: list[Tensor], theirs: list[Tensor]) -> str | None:
    for number, pair in enumerate(zip(ours, theirs, strict=False), 1):
        mine, other = (f"{pixels.shape[3]}x{pixels.shape[2]}" for pixels in pair)
        if mine != other:
            return f"picture {number} is resized to {mine} here and to {other} in transformers"
    return None


def _pixels(ours: list[Tensor], theirs: list[Tensor], levels: float) -> Finding:
    if detail := _resizing(ours, theirs):
        return Finding("pixels", "DIFFERS", detail)
    for number, (mine, other) in enumerate(zip(ours, theirs, strict=True), 1):
        error = levels * (mine - other).abs()  # a still image's one frame stands against the reference's two
        if not error.max() <= PIXEL_TOLERANCE:
            count = int((error > PIXEL_TOLERANCE).any(1).any(0).sum())
            return Finding("pixels", "DIFFERS", f"picture {number}: {count} pixels, by up to {error.max():.0f} levels")
    return Finding("pixels", "same", ", ".join(f"{pixels.shape[3]}x{pixels.shape[2]}" for pixels in ours))


def compare_embeddings(ours: list[Tensor], theirs: list[Tensor], exact: list[Tensor]) -> Finding:
    details = []
    for number, (mine, other, truth) in enumerate(zip(ours, theirs, exact, strict=True), 1):
        error, rounding = (float((side - truth).norm() / truth.norm()) for side in (mine, other))
        allowed = allowance(EMBEDDING_TOLERANCE, rounding)
        detail = f"relative error {error:.1e} (allowed {allowed:.1e})"
        if not error <= allowed:
            return Finding("image embeddings", "DIFFERS", f"picture {number}: {detail}")
        details.append((error / allowed, detail))
    return Finding("image embeddings", "same", max(details)[1])


def _logits(ours: EngineAnswer, theirs: Tensor, exact: Tensor, decode: Decode) -> Finding:
    """Only the likeliest tokens count: the engine reports no others, and the far tail is all rounding."""
    steps = [[(token, entry.chosen), *entry.top] for token, entry in zip(ours.token_ids, ours.logprobs, strict=True)]
    ids = torch.tensor([[token for token, _ in step] for step in steps])
    mine, truth = torch.tensor([[logprob for _, logprob in step] for step in steps]), exact.gather(1, ids)
    allowed = allowance(LOGPROB_TOLERANCE, float((theirs.gather(1, ids) - truth).abs().max()))
    errors, shortfalls = (mine - truth).abs().amax(1).tolist(), (exact.amax(1) - truth[:, 0]).tolist()
    preferred = theirs.argmax(1).tolist()

    def fork(at: int, rival: int) -> str:
        gap = abs(float(exact[at, rival] - truth[at, 0]))
        return f"{decode([ours.token_ids[at]])!r} here and {decode([rival])!r} in transformers, {gap:.1e} apart"

    for at, (error, shortfall) in enumerate(zip(errors, shortfalls, strict=True)):
        if not error <= allowed:
            detail = f"a logprob is off by {error:.1e} (allowed {allowed:.1e})"
            return Finding("logits", "DIFFERS", f"at answer token {at}, {detail}")
        if not shortfall <= 2 * allowed:  # each of the two logprobs may be off by the allowance
            return Finding("logits", "DIFFERS", f"answer token {at} is {fork(at, int(exact[at].argmax()))}")
    summary = f"{len(steps)} tokens, logprobs within {max(errors):.1e} (allowed {allowed:.1e})"
    for at, (token, rival) in enumerate(zip(ours.token_ids, preferred, strict=True)):
        if token != rival:
            return Finding("logits", "near-tie", f"answer token {at} is {fork(at, rival)}; {summary}")
    return Finding("logits", "same", summary)


def allowance(in_float32: float, rounding: float) -> float:
    """A reference that has overflowed excuses nothing."""
    return max(in_float32, ROUNDING_MULTIPLE * rounding) if math.isfinite(rounding) else in_float32
