"""Turns a scheduled batch into the arrays that every rank needs to run it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vl_engine.protocol.prefix import PAGE_SIZE
from vl_engine.protocol.step import ON_DEVICE, MediaPlacement, ScoredTokens, StepInputs
from vl_engine.scheduler.scheduler import PrefillChunk, ScheduledBatch


class _Decodes(NamedTuple):
    """Arrays with an entry for each decode, and for each token of a draft."""

    token_ids: np.ndarray
    batch_slots: np.ndarray
    seq_lens: np.ndarray
    kv_slots: np.ndarray
    positions: np.ndarray


def build_inputs(batch: ScheduledBatch) -> StepInputs:
    token_ids, batch_slots, seq_lens, kv_slots, positions = _decodes(batch)
    decodes, chunks = len(token_ids), batch.chunks
    updates = [number for place, page in batch.table_updates.items() for number in (*place, page)]
    table_updates = _array(updates).reshape(-1, 3).T
    if not chunks:  # the usual step, in which there is nothing to join
        counting = np.arange(decodes + 1)
        return StepInputs(
            num_decodes=decodes,
            decode_token_ids=token_ids,
            chunk_token_ids=counting[:0],
            positions=positions[:, None].repeat(3, axis=1),
            kv_slots=kv_slots,
            batch_slots=batch_slots,
            seq_lens=seq_lens,
            query_starts=counting,
            logits_indices=counting[:-1],
            table_updates=table_updates,
            placements=[],
        )
    query_starts = np.cumsum([0, *[1] * decodes, *(chunk.end - chunk.start for chunk in chunks)])
    bounds = list(zip(chunks, pairwise(query_starts[decodes:].tolist()), strict=True))
    sampled = _array([end - 1 for chunk, (_, end) in bounds if _is_sampled(chunk)])
    return StepInputs(
        num_decodes=decodes,
        decode_token_ids=token_ids,
        chunk_token_ids=_array([token for chunk in chunks for token in chunk.sequence.tokens[chunk.start : chunk.end]]),
        positions=np.concatenate([np.repeat(positions[:, None], 3, axis=1), *map(_positions, chunks)]),
        kv_slots=np.concatenate([kv_slots, *map(_kv_slots, chunks)]),
        batch_slots=np.concatenate([batch_slots, [chunk.sequence.batch_slot for chunk in chunks]]),
        seq_lens=np.concatenate([seq_lens, [chunk.end for chunk in chunks]]),
        query_starts=query_starts,
        logits_indices=np.concatenate([np.arange(decodes), sampled]),
        table_updates=table_updates,
        placements=[place for chunk, (start, _) in bounds for place in _placements(chunk, start)],
        scored=_scored_tokens([(chunk, start) for chunk, (start, _) in bounds if chunk.scored]),
    )


def _decodes(batch: ScheduledBatch) -> _Decodes:
    sequences, lengths = batch.decodes, [each.computed for each in batch.decodes]
    if batch.drafts:
        sequences, lengths, token_ids = [], [], []
        for index, sequence in enumerate(batch.decodes):
            draft = batch.drafts.get(index, ())
            first = sequence.computed - len(draft)
            tokens = [sequence.tokens[-1] if len(sequence.tokens) == first else ON_DEVICE, *draft]
            sequences += [sequence] * len(tokens)
            lengths += range(first, sequence.computed + 1)
            token_ids += tokens
    else:
        token_ids = [each.tokens[-1] if len(each.tokens) == each.computed else ON_DEVICE for each in sequences]
    seq_lens = _array(lengths)
    columns, offsets = np.divmod(seq_lens - 1, PAGE_SIZE)
    pages = [each.pages[column] for each, column in zip(sequences, columns.tolist(), strict=True)]
    return _Decodes(
        token_ids=_array(token_ids),
        batch_slots=_array([each.batch_slot for each in sequences]),
        seq_lens=seq_lens,
        kv_slots=_array(pages) * PAGE_SIZE + offsets,
        positions=seq_lens - 1 + _array([each.position_offset for each in sequences]),
    )


def _scored_tokens(chunks: list[tuple[PrefillChunk, int]]) -> ScoredTokens | None:
    """Each chunk comes with the index of its first token in the step."""
    if not chunks:
        return None
    return ScoredTokens(
        indices=_array([first + token - chunk.start for chunk, first in chunks for token in chunk.scored]),
        token_ids=_array([chunk.sequence.tokens[token + 1] for chunk, _ in chunks for token in chunk.scored]),
        alternatives=max(chunk.sequence.params.prompt_logprobs or 0 for chunk, _ in chunks),
    )


def _is_sampled(chunk: PrefillChunk) -> bool:
    return chunk.end >= len(chunk.sequence.tokens)


def _array(values: list) -> np.ndarray:
    return np.fromiter(values, np.int64, len(values))


def _positions(chunk: PrefillChunk) -> np.ndarray:
    sequence = chunk.sequence
    answer = np.arange(max(chunk.start, sequence.prompt_len), chunk.end) + sequence.position_offset
    return np.concatenate([sequence.positions[chunk.start : chunk.end], np.repeat(answer[:, None], 3, axis=1)])


def _kv_slots(chunk: PrefillChunk) -> np.ndarray:
    columns, offsets = np.divmod(np.arange(chunk.start, chunk.end), PAGE_SIZE)
    return _array(chunk.sequence.pages[columns[0] : columns[-1] + 1])[columns - columns[0]] * PAGE_SIZE + offsets


def _placements(chunk: PrefillChunk, target: int) -> Iterator[MediaPlacement]:
    """One for each piece that the chunk reaches into."""
    for span, entry in chunk.media:
        token, end = max(span.start, chunk.start), min(span.end, chunk.end)
        while token < end:
            index, row = divmod(span.first_row + token - span.start, entry.piece_tokens)
            count = min(entry.piece_tokens - row, end - token)
            yield MediaPlacement(entry.pieces[index - entry.first].key, row, target + token - chunk.start, count)
            token += count
