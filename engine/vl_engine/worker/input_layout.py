"""Lays a step's inputs out in one flat array, so that they reach the device in one copy, padded to any shape."""

from typing import Any, NamedTuple

import numpy as np

from vl_engine.protocol.step import ON_DEVICE, StepInputs
from vl_engine.worker.shared_prefixes import SharedPrefixes
from vl_kernels.sharing import FIELDS


class StepShape(NamedTuple):
    tokens: int
    decodes: int
    chunks: int = 0
    logits: int = 0  # with no chunks it is 0, and every token has logits

    @classmethod
    def of(cls, inputs: StepInputs) -> "StepShape":
        """With no padding, except that a step which samples nothing still takes one token through the last layer."""
        chunks = len(inputs.seq_lens) - inputs.num_decodes
        return cls(len(inputs.kv_slots), inputs.num_decodes, chunks, chunks and max(len(inputs.logits_indices), 1))

    def holds(self, other: "StepShape") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))


class InputViews(NamedTuple):
    """The parts of the flat array, on the host or on the device. A step with no chunks has only the first seven."""

    batch_slots: Any  # [decodes + chunks]
    seq_lens: Any  # [decodes + chunks]
    query_starts: Any  # [decodes + chunks + 1]
    kv_slots: Any  # [tokens]
    positions: Any  # [3 * tokens]
    token_ids: Any  # [tokens]; one that is still on the device stands here as -1 - its batch slot
    sharing: Any  # [decodes * FIELDS], as in `PagedBatch`
    is_media: Any = None  # [tokens]
    logits_indices: Any = None  # [logits]
    logits_batch_slots: Any = None  # [logits]
    logits_seq_lens: Any = None  # [logits], up to and with the token
    logits_sharing: Any = None  # [logits * FIELDS]


def aligned_size(sizes: list[int]) -> int:
    return sum(size + size % 2 for size in sizes)


def aligned_parts(flat: Any, sizes: list[int]) -> list[Any]:
    """Each starts at a multiple of 16 bytes."""
    parts, start = [], 0
    for size in sizes:
        parts.append(flat[start : start + size])
        start += size + size % 2
    return parts


def flat_size(shape: StepShape) -> int:
    return aligned_size(_sizes(shape))


def split(flat: Any, shape: StepShape) -> InputViews:
    return InputViews(*aligned_parts(flat, _sizes(shape)))


def blank(shape: StepShape) -> np.ndarray:
    """Nothing but padding: sequences of no length, which read nothing, and tokens that are written nowhere."""
    flat = np.zeros(flat_size(shape), np.int64)
    split(flat, shape).kv_slots[:] = -1
    return flat


def lay_out(inputs: StepInputs, shape: StepShape) -> np.ndarray:
    """Padding follows the real decodes, chunks, tokens and logits, each in its own part: see `PagedBatch`."""
    flat = blank(shape)
    views, tokens, decodes = split(flat, shape), len(inputs.kv_slots), inputs.num_decodes
    views.batch_slots[:decodes], views.seq_lens[:decodes] = inputs.batch_slots[:decodes], inputs.seq_lens[:decodes]
    views.kv_slots[:tokens], views.positions[: 3 * tokens] = inputs.kv_slots, inputs.positions.ravel()
    views.query_starts[: shape.decodes + 1] = np.arange(shape.decodes + 1)
    known = inputs.decode_token_ids
    views.token_ids[:decodes] = np.where(known == ON_DEVICE, -1 - inputs.batch_slots[:decodes], known)
    if not shape.chunks:
        return flat

    chunks = slice(shape.decodes, shape.decodes + len(inputs.seq_lens) - decodes)
    views.batch_slots[chunks], views.seq_lens[chunks] = inputs.batch_slots[decodes:], inputs.seq_lens[decodes:]
    views.query_starts[chunks], views.query_starts[chunks.stop :] = inputs.query_starts[decodes:-1], tokens
    views.token_ids[decodes:tokens] = inputs.chunk_token_ids
    for placement in inputs.placements:
        views.is_media[placement.target : placement.target + placement.length] = 1
    indices = inputs.logits_indices
    owners = np.searchsorted(inputs.query_starts, indices, side="right") - 1
    views.logits_indices[: len(indices)], views.logits_batch_slots[: len(indices)] = indices, inputs.batch_slots[owners]
    views.logits_seq_lens[: len(indices)] = inputs.seq_lens[owners] - (inputs.query_starts[owners + 1] - 1 - indices)
    return flat


def add_sharing(flat: np.ndarray, inputs: StepInputs, shape: StepShape, prefixes: SharedPrefixes) -> bool:
    """Fills in the sharing tables of a step that has been laid out. Returns whether any of its decodes share keys."""
    views = split(flat, shape)
    batches = [(views.sharing, views.batch_slots, views.seq_lens, inputs.num_decodes)]
    if shape.chunks:
        logits = len(inputs.logits_indices)
        batches.append((views.logits_sharing, views.logits_batch_slots, views.logits_seq_lens, logits))
    shares = False
    for target, batch_slots, seq_lens, rows in batches:
        if (table := prefixes.find(batch_slots[:rows], seq_lens[:rows])) is not None:
            target[: table.size], shares = table.ravel(), True
    return shares


def _sizes(shape: StepShape) -> list[int]:
    sequences = shape.decodes + shape.chunks
    sizes = [sequences, sequences, sequences + 1, shape.tokens, 3 * shape.tokens, shape.tokens, FIELDS * shape.decodes]
    return [*sizes, shape.tokens, *[shape.logits] * 3, FIELDS * shape.logits] if shape.chunks else sizes
