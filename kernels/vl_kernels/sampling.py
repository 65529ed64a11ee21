"""The reference set of sampling kernels, and a check of any other set against it."""

import dataclasses
import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vl_kernels.reference import sampling as reference
from vl_kernels.sampling_interface import GROUP_SIZE, SLOT_OPTIONS, SamplingBatch, SamplingKernels, TokenScores

REFERENCE_SAMPLING_KERNELS = SamplingKernels(reference.process_logits, reference.find_cutoffs, reference.pick_tokens)

_Data = TypeVar("_Data", SamplingBatch, TokenScores)
_CPU = torch.device("cpu")
_ROUNDING = 1e-4  # far above float32's error in a score or a sum of probabilities, and far below any option's effect
_PROMPT_LEN, _CONTEXT = 24, 64
_PENALTIES = {"penalised": 1, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25}
# The check's rows: a name, the spread of the logits, and the options that differ from plain sampling.
_CASES: list[tuple[str, float, dict[str, float]]] = [
    ("greedy decoding", 3, {"temperature": 0}),
    ("a repetition penalty", 3, {"temperature": 0, "penalised": 1, "repetition_penalty": 1.5}),
    ("penalties and a bias", 3, {"temperature": 0.7, "bias_end": 8, **_PENALTIES}),
    ("min_tokens", 3, {"bias_start": 4, "bias_end": 12, "min_len": _CONTEXT}),
    ("top-k", 1, {"temperature": 1.5, "top_k": 3}),
    ("top-p", 4, {"top_p": 0.8}),
    ("top-p on flat logits", 0.3, {"top_p": 0.5}),
    ("top-k and top-p", 2, {"top_k": 40, "top_p": 0.7}),
    ("min-p", 2, {"min_p": 0.05}),
    ("a grammar", 1, {}),
    ("a NaN", 1, {"top_p": 0.9}),
    ("no finite logit", 1, {"temperature": 0}),
]
_NAMES = [name for name, _, _ in _CASES]


class SamplingMismatch(RuntimeError):
    """A sampling kernel disagrees with the reference by more than rounding explains."""


def check_sampling_kernels(
    kernels: SamplingKernels, device: torch.device, vocab_size: int, dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """Raises `SamplingMismatch` unless the kernels, on `device`, agree with the reference on the CPU.

    Each stage is judged on the inputs that it really got, so that a near-tie in one cannot fail the next. Given the
    dtype of the model's logits, the check compiles everything that sampling will launch. Returns what they gave.
    """
    logits, host_batch = _example(vocab_size, dtype)
    batch = _copy_to(host_batch, device)
    scores = kernels.process_logits(logits.to(device, copy=True), batch)
    host_scores = _copy_to(scores, _CPU)
    _check_scores(host_scores, reference.process_logits(logits, host_batch))
    cutoffs = kernels.find_cutoffs(scores, batch)
    _check_cutoffs(cutoffs.cpu(), host_scores, host_batch)
    tokens, finite = kernels.pick_tokens(scores, cutoffs, batch)
    _check_tokens(tokens.cpu(), finite.cpu(), host_scores, cutoffs.cpu(), host_batch)
    slots, positions = host_batch.rows[:, :2].long().T
    recorded = batch.history.cpu()[slots, positions] == tokens.cpu()
    _require(recorded | torch.from_numpy(batch.option("penalised") == 0), "pick_tokens left a wrong history")
    return {"the scores": host_scores.values, "the tokens": tokens.where(finite, 0)}


def _example(vocab: int, dtype: torch.dtype) -> tuple[Tensor, SamplingBatch]:
    count, random = len(_CASES), np.random.default_rng(0)
    slots = np.arange(count)[::-1]
    options = np.zeros(count, SLOT_OPTIONS)
    options["seed"] = random.integers(-(2**63), 2**63, count)
    plain = {"temperature": 1, "top_k": vocab, "top_p": 1, "repetition_penalty": 1, "prompt_len": _PROMPT_LEN}
    for slot, (_, _, changes) in zip(slots, _CASES, strict=True):
        for name, value in (plain | changes).items():
            options[name][slot] = value
    options["top_k"] = options["top_k"].clip(max=vocab)
    rows = np.stack([slots, _CONTEXT - 1 - np.arange(count), np.full(count, -1)], axis=1).astype(np.int32)
    rows[_NAMES.index("a grammar"), 2] = 1

    logits = random.standard_normal((count, vocab), np.float32) * np.array(
        [[spread] for _, spread, _ in _CASES], np.float32
    )
    logits[_NAMES.index("greedy decoding"), [vocab // 3, vocab - 1]] = 20  # a tie, which the first must win
    logits[_NAMES.index("a NaN"), vocab // 2] = math.nan
    logits[_NAMES.index("no finite logit")] = -math.inf
    frequent = random.choice(vocab, 24, replace=False).astype(np.int32)
    arrays = (
        options.view(np.int32).reshape(count, -1),
        rows,
        random.choice(frequent, (count, _CONTEXT)),
        frequent[:12],
        random.uniform(-5, 5, (12, 2)).astype(np.float32),
        random.integers(-(2**31), 2**31, (2, -(-vocab // 32)), np.int32),
    )
    table, row_table, history, bias_ids, bias_amounts, masks = map(torch.from_numpy, arrays)
    batch = SamplingBatch(table, row_table, history, bias_ids, bias_amounts, masks, options, rows)
    return torch.from_numpy(logits).to(dtype), batch


def _check_scores(actual: TokenScores, expected: TokenScores) -> None:
    close = torch.isclose(actual.values, expected.values, rtol=_ROUNDING, atol=_ROUNDING, equal_nan=True)
    _require(close.all(-1), "process_logits gave wrong scores")
    maxima = reference.grouped(actual.values).amax(-1)
    equal = actual.group_max.nan_to_num(math.inf, math.inf) == maxima.nan_to_num(math.inf, math.inf)
    _require(equal.all(-1), "process_logits gave wrong group maxima")


def _check_cutoffs(cutoffs: Tensor, scores: TokenScores, batch: SamplingBatch) -> None:
    """The tokens kept must lie between those of slightly stricter and slightly laxer options."""

    def kept(cutoffs: Tensor) -> Tensor:
        return ((scores.values >= cutoffs[:, None]) & scores.values.isfinite()).sum(-1)

    def reference_kept(laxity: float) -> Tensor:
        options = batch.host_options.copy()
        options["top_p"][options["top_p"] < 1] += laxity
        options["min_p"] *= 1 - laxity
        return kept(reference.find_cutoffs(scores, dataclasses.replace(batch, host_options=options)))

    is_drawn = torch.from_numpy(batch.option("temperature") > 0) & scores.group_max.amax(-1).isfinite()
    _require(~is_drawn | (kept(cutoffs) >= reference_kept(-_ROUNDING)), "find_cutoffs kept too few tokens")
    _require(~is_drawn | (kept(cutoffs) <= reference_kept(_ROUNDING)), "find_cutoffs kept too many tokens")


def _check_tokens(tokens: Tensor, finite: Tensor, scores: TokenScores, cutoffs: Tensor, batch: SamplingBatch) -> None:
    """A drawn token must win both of its picks, or lose by no more than rounding."""
    values, rows = scores.values, torch.arange(len(tokens))
    _require(finite == values.amax(-1).isfinite(), "pick_tokens gave a wrong finiteness flag")
    _require((tokens >= 0) & (tokens < values.shape[1]), "pick_tokens gave a token outside the vocabulary")
    is_random = torch.from_numpy(batch.option("temperature") > 0)
    _require(~finite | is_random | (tokens == values.argmax(-1)), "pick_tokens missed the first maximum")

    groups = reference.grouped(values.masked_fill(values < cutoffs[:, None], -math.inf))
    seeds = torch.from_numpy(batch.option("seed"))
    group_noise, member_noise = reference.gumbel_noise(seeds, batch.rows[:, 1].long(), values.shape[1])
    group, member = tokens // GROUP_SIZE, tokens % GROUP_SIZE
    for noisy, pick in (groups.logsumexp(-1) + group_noise, group), (groups[rows, group] + member_noise, member):
        wins = noisy[rows, pick] >= noisy.amax(-1) - _ROUNDING
        _require(~finite | ~is_random | wins, "pick_tokens drew a wrong token")


def _require(passed: Tensor, fault: str) -> None:
    if failed := [name for name, row_passed in zip(_NAMES, passed.tolist(), strict=True) if not row_passed]:
        raise SamplingMismatch(f"{fault} in the test rows for: {', '.join(failed)}.")


def _copy_to(data: _Data, device: torch.device) -> _Data:
    tensors = {name: value.to(device, copy=True) for name, value in vars(data).items() if isinstance(value, Tensor)}
    return dataclasses.replace(data, **tensors)  # type: ignore[arg-type]
