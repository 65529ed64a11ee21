"""Lays out what the device needs to settle a step's drafts in one flat array, padded as the step was."""

from typing import Any, NamedTuple

import numpy as np

from vl_engine.protocol.step import StepInputs
from vl_engine.worker.input_layout import StepShape, aligned_parts, aligned_size


class DraftViews(NamedTuple):
    """The parts of the flat array, on the host or on the device. All but the first two are for the MTP head."""

    run_starts: Any  # [decodes]: see `StepInputs.run_starts`
    drafted: Any  # [decodes]: see `drafted_rows`
    next_ids: Any  # [tokens]: see `HeadInputs`
    first_logits: Any  # [sampled], as are the rest: the sequence's first row of logits
    logits: Any  # how many it has
    first_token: Any  # the token that the first belongs to
    first_entry: Any  # that token's place in the step's `seq_lens`
    batch_slots: Any  # in padding, the spare slot
    capacities: Any  # the tokens that its pages hold; 0 if it gets no guesses


def draft_size(shape: StepShape, sampled: int) -> int:
    return aligned_size(_sizes(shape, sampled))


def split_drafts(flat: Any, shape: StepShape, sampled: int) -> DraftViews:
    return DraftViews(*aligned_parts(flat, _sizes(shape, sampled)))


def blank_drafts(shape: StepShape, sampled: int, spare_slot: int) -> np.ndarray:
    flat = np.zeros(draft_size(shape, sampled), np.int64)
    views = split_drafts(flat, shape, sampled)
    views.run_starts[:], views.batch_slots[:] = np.arange(shape.decodes), spare_slot
    return flat


def lay_out_drafts(
    inputs: StepInputs, drafted: np.ndarray, shape: StepShape, sampled: int, spare_slot: int
) -> np.ndarray:
    flat, decodes, starts = blank_drafts(shape, sampled, spare_slot), inputs.num_decodes, inputs.run_starts()
    views, indices = split_drafts(flat, shape, sampled), inputs.logits_indices
    views.run_starts[:decodes], views.drafted[:decodes] = starts, drafted
    if head := inputs.head:
        firsts = np.append(np.unique(starts), np.arange(decodes, len(indices)))
        owners, count = np.searchsorted(inputs.query_starts, indices[firsts], side="right") - 1, len(firsts)
        views.next_ids[: len(head.next_ids)] = head.next_ids
        views.first_logits[:count], views.logits[:count] = firsts, np.diff(firsts, append=len(indices))
        views.first_token[:count], views.batch_slots[:count] = indices[firsts], inputs.batch_slots[owners]
        views.first_entry[:count] = np.where(owners < decodes, owners, owners + shape.decodes - decodes)
        views.capacities[:count] = head.capacities if head.guesses else 0
    return flat


def _sizes(shape: StepShape, sampled: int) -> list[int]:
    return [shape.decodes, shape.decodes, shape.tokens, *[sampled] * 6]
