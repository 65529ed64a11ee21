"""Turns a step's logits into tokens and logprobs, without waiting for the device."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from vl_engine.errors import RequestError
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.planning.sampler_memory import LOGPROB_CHUNK_ROWS
from vl_engine.protocol.logprobs import Logprobs
from vl_engine.structured.masks import Masks
from vl_engine.worker.sampling.logprobs import pack_records, token_logprobs
from vl_engine.worker.sampling.state import SampledSequence, SamplingState
from vl_kernels.sampling_interface import SamplingBatch, SamplingKernels

_NO_DRAFTS: Mapping[int, Sequence[int]] = MappingProxyType({})
_NO_MASKS: Mapping[int, Masks] = MappingProxyType({})


@dataclass
class SamplerOutput:
    """The result for each row of logits. The host's tensors hold their values once the step has run."""

    tokens: Tensor  # int64 [rows], on the device
    host: list[Tensor]  # the tokens and their finiteness; then, if any row asked, the four parts of the logprobs
    logprob_counts: dict[int, int]  # alternatives wanted, by row
    grammar_errors: dict[int, RequestError]  # by the sequence's index in the batch
    draft_limits: dict[int, int]  # likewise: how much of its draft a constraint allows. The rows past that are void
    unmasked: set[int]  # likewise: those that have a constraint but were given no masks. All their rows are void

    def read(self) -> tuple[list[int], list[bool], dict[int, Logprobs]]:
        """Each row's token, whether its logits were finite, and the logprobs of the rows that asked for them."""
        tokens, finite, *parts = self.host
        logprobs = {}
        if parts:
            columns = parts[0].tolist(), parts[1].tolist(), pack_records(parts)
            for (row, count), chosen, rank, record in zip(self.logprob_counts.items(), *columns, strict=True):
                logprobs[row] = Logprobs(chosen, int(rank), record[2 : 2 + 2 * count].tobytes())
        return tokens.tolist(), finite.tolist(), logprobs


class Sampler:
    """A row's token depends only on its logits, the sequence's options, seed and earlier tokens, and its position."""

    def __init__(
        self, kernels: SamplingKernels, copier: HostDeviceCopier, vocab_size: int, max_seqs: int, max_model_len: int
    ) -> None:
        self._kernels, self._copier, self._max_model_len = kernels, copier, max_model_len
        self._state = SamplingState(vocab_size, max_seqs, max_model_len, copier)
        self._no_masks = torch.empty((0, -(-vocab_size // 32)), dtype=torch.int32, device=copier.device)

    def sample(
        self,
        logits: Tensor,
        sequences: Sequence[SampledSequence],
        slots: np.ndarray,
        lengths: np.ndarray,
        drafts: Mapping[int, Sequence[int]] = _NO_DRAFTS,
        masks: Mapping[int, Masks] = _NO_MASKS,
    ) -> SamplerOutput:
        """Samples position `lengths[i]` of `sequences[i]`, which is in batch slot `slots[i]`.

        The host must know all `lengths` tokens of each sequence that has not ended.

        A sequence with `drafts[i]` has one more row of logits after each draft token, directly below its first row.
        Those rows are sampled as if the drafts before them were part of the answer. So a draft is right exactly when
        it equals the token of the row before it; the caller keeps the tokens up to the first row that disagrees.
        A sequence with a constraint needs `masks[i]`.

        The logits are left as they are. If the call fails for lack of memory, it may be repeated.
        """
        host_rows = self._rows(slots, lengths, drafts)
        assert len(host_rows) == len(logits), "one row of logits for each sequence and for each draft token"
        self._state.update(sequences, slots, lengths, drafts)
        if constrained := self._state.has_grammar[slots].nonzero()[0].tolist():
            host_masks = self._stacked(masks, constrained, drafts)
            host_rows[self._state.has_grammar[host_rows[:, 0]], 2] = np.arange(len(host_masks))
            rows, device_masks = self._copier.upload(host_rows, host_masks)
        else:
            (rows,), device_masks = self._copier.upload(host_rows), self._no_masks
        batch = self._state.batch(host_rows, rows, device_masks)
        tokens, finite = self._run_kernels(logits, batch)

        logprobs, logprob_counts = [], {}
        if self._state.logprobs[slots].max() >= 0:
            counts, by_mode = self._state.logprobs[host_rows[:, 0]], dict[str, list[int]]()
            for row in np.flatnonzero(counts >= 0).tolist():
                by_mode.setdefault(self._state.logprob_options[host_rows[row, 0]][0], []).append(row)
            chunks = [
                chunk
                for mode, asking in by_mode.items()
                for chunk in self._logprobs(logits, tokens, batch, np.array(asking), mode, int(counts.max()))
            ]
            logprobs = (
                list(chunks[0]) if len(chunks) == 1 else [torch.cat(parts) for parts in zip(*chunks, strict=True)]
            )
            logprob_counts = {row: int(counts[row]) for asking in by_mode.values() for row in asking}
        host = self._copier.download(tokens, finite, *logprobs)
        errors = {index: error for index, error in masks.items() if isinstance(error, RequestError)}
        limits = {index: len(each) - 1 for index, each in masks.items() if not isinstance(each, RequestError)}
        return SamplerOutput(tokens, host, logprob_counts, errors, limits, set(constrained) - masks.keys())

    def _rows(self, slots: np.ndarray, lengths: np.ndarray, drafts: Mapping[int, Sequence[int]]) -> np.ndarray:
        """`SamplingBatch.rows`, with no grammar mask assigned yet."""
        rows = np.empty((len(slots), 3), np.int32)
        rows[:, 0], rows[:, 1], rows[:, 2] = slots, lengths, -1
        if drafts:
            counts = np.ones(len(slots), np.int64)
            counts[list(drafts)] += [len(draft) for draft in drafts.values()]
            rows = rows.repeat(counts, axis=0)
            rows[:, 1] += np.arange(len(rows)) - (counts.cumsum() - counts).repeat(counts)
            assert rows[:, 1].max() < self._max_model_len, "the token after the last draft must fit the context"
        return rows

    def _stacked(
        self, masks: Mapping[int, Masks], constrained: list[int], drafts: Mapping[int, Sequence[int]]
    ) -> np.ndarray:
        """A mask for each row of the constrained sequences. That of a void row allows every token."""
        rows = len(constrained) + sum(len(drafts.get(index, ())) for index in constrained)
        stacked, first = np.full((rows, self._no_masks.shape[1]), -1, np.int32), 0
        for index in constrained:
            count = 1 + len(drafts.get(index, ()))
            if isinstance(own := masks.get(index), np.ndarray):
                stacked[first : first + min(len(own), count)] = own[:count]
            first += count
        return stacked

    def _run_kernels(self, logits: Tensor, batch: SamplingBatch) -> tuple[Tensor, Tensor]:
        scores = self._kernels.process_logits(logits, batch)
        cutoffs = self._kernels.find_cutoffs(scores, batch) if batch.option("temperature").any() else None
        return self._kernels.pick_tokens(scores, cutoffs, batch)

    def _logprobs(
        self, logits: Tensor, tokens: Tensor, batch: SamplingBatch, asking: np.ndarray, mode: str, count: int
    ) -> Iterator[tuple[Tensor, ...]]:
        """`token_logprobs` of the asking rows, chunk by chunk."""
        named = np.full((len(asking), count), -1)
        for row, slot in zip(named, batch.host_rows[asking, 0].tolist(), strict=True):
            ids = self._state.logprob_options[slot][1]
            row[: len(ids)] = ids
        if mode.startswith("processed"):
            logits = self._processed(logits, batch)
        uploaded = self._copier.upload(asking, *([named] if (named >= 0).any() else []))
        for rows, *ids in zip(*(each.split(LOGPROB_CHUNK_ROWS) for each in uploaded), strict=True):
            own = ids[0] if ids else None
            yield token_logprobs(logits.index_select(0, rows).float(), tokens[rows], count, own, "logprobs" in mode)

    def _processed(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """The scores that the tokens were drawn from. They are computed again, since the draw may overwrite them."""
        scores = self._kernels.process_logits(logits, batch)
        if not (temperature := batch.option("temperature")).any():
            return scores.values
        (greedy,) = self._copier.upload((temperature == 0).astype(np.int32))
        cutoffs = self._kernels.find_cutoffs(scores, batch).masked_fill(greedy > 0, -math.inf)
        return scores.values.masked_fill_(scores.values < cutoffs[:, None], -math.inf)
