"""What the sampler keeps on the device for each batch slot: its options, its logit bias and its tokens so far."""

import itertools
from collections.abc import Mapping, Sequence, Set
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vl_engine.layers.device import HostDeviceCopier
from vl_engine.planning.sampler_memory import HISTORY_CHUNK_TOKENS
from vl_engine.sampling_params import SamplingParams
from vl_engine.structured.constraint import Constraint
from vl_kernels.sampling_interface import SLOT_OPTIONS, SamplingBatch

_GREEDY_BELOW = 1e-5  # Qwen's checkpoints spell greedy decoding as a temperature of 1e-6
_TOO_EARLY = -1e30  # finite, so that a grammar which allows nothing but an end token still gets it
_NOBODY = -1

_Bias = tuple[np.ndarray, np.ndarray]  # as `SamplingBatch.bias_ids` and `bias_amounts`
_NO_BIAS: _Bias = np.zeros(0, np.int32), np.zeros((0, 2), np.float32)


class SampledSequence(Protocol):
    """What sampling reads of a sequence."""

    @property
    def seq_id(self) -> int:
        """An id, at least 0, that no other sequence ever has."""

    @property
    def params(self) -> SamplingParams:
        """With every default filled in."""

    @property
    def seed(self) -> int: ...

    @property
    def tokens(self) -> Sequence[int]:
        """The prompt, then the answer so far."""

    @property
    def prompt_len(self) -> int: ...

    @property
    def end_ids(self) -> Set[int]: ...

    @property
    def matcher(self) -> Constraint | None: ...


class SamplingState:
    """A slot's state is written when a sequence is first sampled in it. After that only the kernels add to it."""

    def __init__(self, vocab_size: int, max_seqs: int, max_model_len: int, copier: HostDeviceCopier) -> None:
        self._vocab_size, self._copier = vocab_size, copier
        self.logprobs = np.full(max_seqs, -1)  # by slot: how many alternatives to report, or -1 for no logprobs
        self.logprob_options: dict[int, tuple[str, Sequence[int]]] = {}  # by slot: the mode, and `logprob_token_ids`
        self.has_grammar = np.zeros(max_seqs, np.bool_)
        self._seq_ids = np.full(max_seqs, _NOBODY)
        self._host_options = np.zeros(max_seqs, SLOT_OPTIONS)
        self._biases: dict[int, _Bias] = {}  # by slot
        (self._options,) = copier.upload(_as_words(self._host_options))
        self._bias_ids, self._bias_amounts = copier.upload(*_NO_BIAS)
        self._history = torch.zeros((max_seqs, max_model_len), dtype=torch.int32, device=copier.device)

    def update(
        self,
        sequences: Sequence[SampledSequence],
        slots: np.ndarray,
        lengths: np.ndarray,
        drafts: Mapping[int, Sequence[int]],
    ) -> None:
        """Loads the sequences that are new in their slots, and appends the drafts to the histories.

        A slot counts as loaded only once everything has reached the device, so a call that fails can be repeated.
        """
        wanted, loaded = [sequence.seq_id for sequence in sequences], self._seq_ids[slots]
        if wanted == loaded.tolist() and not drafts:  # the usual step; lists compare faster than arrays are made
            return
        seq_ids = np.array(wanted)
        new = np.flatnonzero(loaded != seq_ids)
        arrivals = {int(slots[index]): sequences[index] for index in new.tolist()}
        if arrivals:
            # A preempted sequence may later return to a slot that it had before, whose history is then out of date.
            self._seq_ids[np.isin(self._seq_ids, seq_ids[new])] = self._seq_ids[slots[new]] = _NOBODY
            self._write_options(arrivals)
        penalised = self._host_options["penalised"]
        runs = [(slot, 0, sequence.tokens) for slot, sequence in arrivals.items()]
        runs += [(int(slots[index]), int(lengths[index]), draft) for index, draft in drafts.items()]
        self._write_history([run for run in runs if penalised[run[0]]])
        self._seq_ids[slots[new]] = seq_ids[new]

    def batch(self, host_rows: np.ndarray, rows: Tensor, grammar_masks: Tensor) -> SamplingBatch:
        return SamplingBatch(
            options=self._options,
            rows=rows,
            history=self._history,
            bias_ids=self._bias_ids,
            bias_amounts=self._bias_amounts,
            grammar_masks=grammar_masks,
            host_options=self._host_options,
            host_rows=host_rows,
        )

    def _write_options(self, arrivals: Mapping[int, SampledSequence]) -> None:
        """Replaces the whole table, which takes one small copy however many sequences arrive."""
        options, biases = self._host_options.copy(), self._biases.copy()
        for slot, sequence in arrivals.items():
            for name, value in self._options_of(sequence).items():
                options[name][slot] = value
            biases.pop(slot, None)
            if bias := _bias_of(sequence):
                biases[slot] = bias
            params = sequence.params
            self.logprobs[slot] = -1 if params.alternatives is None else params.alternatives
            self.logprob_options[slot] = params.logprobs_mode or "raw_logprobs", params.logprob_token_ids or ()
            self.has_grammar[slot] = sequence.matcher is not None
        bias_tensors = [self._bias_ids, self._bias_amounts]
        if any(slot in biases or slot in self._biases for slot in arrivals):
            sizes = np.array([len(ids) for ids, _ in biases.values()], np.int32)
            options["bias_end"][list(biases)] = sizes.cumsum()
            options["bias_start"][list(biases)] = sizes.cumsum() - sizes
            bias_tensors = self._copier.upload(*map(np.concatenate, zip(_NO_BIAS, *biases.values(), strict=True)))
        (self._options,) = self._copier.upload(_as_words(options))
        self._bias_ids, self._bias_amounts = bias_tensors
        self._host_options, self._biases = options, biases

    def _options_of(self, sequence: SampledSequence) -> dict[str, float | None]:
        params = sequence.params
        is_greedy = np.float32(params.temperature) < _GREEDY_BELOW or params.top_k == 1
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        return {
            "seed": sequence.seed,
            "temperature": 0 if is_greedy else params.temperature,
            "top_k": params.top_k if 0 < (params.top_k or 0) < self._vocab_size else self._vocab_size,
            "top_p": params.top_p,
            "min_p": params.min_p,
            "repetition_penalty": params.repetition_penalty,
            "presence_penalty": params.presence_penalty,
            "frequency_penalty": params.frequency_penalty,
            "penalised": penalties != (1, 0, 0),
            "prompt_len": sequence.prompt_len,
            "min_len": sequence.prompt_len + params.min_tokens,
            "bias_start": 0,
            "bias_end": 0,
        }

    def _write_history(self, runs: list[tuple[int, int, Sequence[int]]]) -> None:
        """Each run is a slot, a position and the tokens from that position on."""
        if not runs:
            return
        context = self._history.shape[1]
        sizes = np.array([len(run) for _, _, run in runs])
        starts = np.array([slot * context + position for slot, position, _ in runs])
        places = np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        tokens = np.fromiter(itertools.chain.from_iterable(run for _, _, run in runs), np.int32, len(places))
        for start in range(0, len(places), HISTORY_CHUNK_TOKENS):
            chunk = slice(start, start + HISTORY_CHUNK_TOKENS)
            self._put_history(places[chunk], tokens[chunk])

    def _put_history(self, places: np.ndarray, tokens: np.ndarray) -> None:
        indices, values = self._copier.upload(places, tokens)
        self._history.put_(indices, values)


def _bias_of(sequence: SampledSequence) -> _Bias | None:
    """`logit_bias`, merged with what holds back the end tokens until `min_tokens` is reached."""
    bias = sequence.params.logit_bias or {}
    held_back = np.fromiter(sequence.end_ids if sequence.params.min_tokens else (), np.int32)
    if not bias and not len(held_back):
        return None
    biased = np.fromiter(bias, np.int32, len(bias))
    ids = np.concatenate([biased, held_back[~np.isin(held_back, biased)]])
    amounts = np.zeros((len(ids), 2), np.float32)
    amounts[: len(bias)] = np.fromiter(bias.values(), np.float32, len(bias))[:, None]
    amounts[np.isin(ids, held_back), 1] = _TOO_EARLY
    return ids, amounts


def _as_words(options: np.ndarray) -> np.ndarray:
    return options.view(np.int32).reshape(len(options), -1)
