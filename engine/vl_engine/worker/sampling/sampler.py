"""Turns a step's logits into tokens and logprobs, without waiting for the device."""

from collections.abc import Mapping, Sequence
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
        tokens, finite = self._run_kernels(logits, self._state.batch(host_rows, rows, device_masks))

        logprobs, logprob_counts = [], {}
        if self._state.logprobs[slots].max() >= 0:
            counts = self._state.logprobs[host_rows[:, 0]]
            asking = np.flatnonzero(counts >= 0)
            logprobs = self._logprobs(logits, tokens, asking, int(counts.max()))
            logprob_counts = dict(zip(asking.tolist(), counts[asking].tolist(), strict=True))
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

    def _logprobs(self, logits: Tensor, tokens: Tensor, asking: np.ndarray, count: int) -> list[Tensor]:
        """`token_logprobs` of the asking rows. They are the model's own, before any sampling option."""
        chunks = [
            token_logprobs(logits.index_select(0, rows).float(), tokens[rows], count)
            for rows in self._copier.upload(asking)[0].split(LOGPROB_CHUNK_ROWS)
        ]
        return list(chunks[0]) if len(chunks) == 1 else [torch.cat(parts) for parts in zip(*chunks, strict=True)]
