"""Finds on the device how much of each draft was right, so that no state and no next step waits for the host."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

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


def kept_rows(run_starts: Tensor, drafted: Tensor, sampled: Tensor) -> Tensor:
    """At each sequence's first row, how many of its rows stand. `OutputProcessor` counts the same. All: [decodes]"""
    is_draft = run_starts != torch.arange(len(run_starts), device=run_starts.device)
    wrong = ((drafted == _VOID) | (is_draft & (drafted != sampled.roll(1)))).long()
    wrong_so_far = wrong.cumsum(0)
    stands = wrong_so_far == (wrong_so_far - wrong).index_select(0, run_starts)
    return torch.zeros_like(wrong).index_add_(0, run_starts, stands.long())
