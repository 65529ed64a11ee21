"""Finds on the device how much of each draft was right, so that no state and no next step waits for the host."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from vl_engine.layers.device import HostDeviceCopier
from vl_engine.protocol.step import StepInputs
from vl_engine.worker.sampling.sampler import SamplerOutput

_VOID = -1


def drafted_rows(inputs: StepInputs, drafts: Mapping[int, Sequence[int]], sampled: SamplerOutput | None) -> np.ndarray:
    """[decodes]: each row's draft token; 0 in a sequence's first row; `_VOID` where its constraint voids the row."""
    rows, firsts = np.zeros(inputs.num_decodes, np.int64), np.unique(inputs.run_starts())
    for index, draft in drafts.items():
        allowed = sampled.draft_limits.get(index, len(draft)) if sampled else 0
        rows[firsts[index] + 1 :][: len(draft)] = [*draft[:allowed], *[_VOID] * (len(draft) - allowed)]
    rows[[firsts[index] for index in (sampled.unmasked if sampled else ()) if index < len(firsts)]] = _VOID
    return rows


def kept_rows(inputs: StepInputs, drafted: np.ndarray, tokens: Tensor, copier: HostDeviceCopier) -> Tensor:
    """[decodes]: at each sequence's first row, how many of its rows stand. `OutputProcessor` counts the same."""
    run_starts = inputs.run_starts()
    starts, guesses, depths = copier.upload(run_starts, drafted, np.arange(len(drafted)) - run_starts)
    wrong = ((guesses == _VOID) | (depths.bool() & (guesses != tokens[: len(drafted)].roll(1)))).long()
    wrong_so_far = wrong.cumsum(0)
    stands = wrong_so_far == (wrong_so_far - wrong).index_select(0, starts)
    return torch.zeros_like(wrong).index_add_(0, starts, stands.long())
