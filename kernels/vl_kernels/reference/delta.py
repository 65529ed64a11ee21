"""The Gated DeltaNet layer, one token at a time in float32."""

from collections.abc import Iterator
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.delta import LENGTH_EPS, DeltaState, DeltaWeights, StateBatch
from vl_kernels.delta_shapes import WINDOW


def decode(out: Tensor, mixed: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: StateBatch) -> None:
    out[: batch.num_decodes] = 0
    for rows in _runs(batch):
        _advance(out, mixed, ba, weights, state, batch, rows.start, rows, bool(batch.tentative[rows.start]))


def prefill(
    out: Tensor, mixed: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: StateBatch
) -> None:
    bounds = pairwise(batch.query_starts[batch.num_decodes :].tolist())
    for sequence, (start, end) in enumerate(bounds, batch.num_decodes):
        if start < end and batch.targets[sequence] >= 0:
            _advance(out, mixed, ba, weights, state, batch, sequence, range(start, end), tentative=False)


def replay(states: DeltaState, batch: StateBatch, kept: Tensor) -> None:
    for first in (rows.start for rows in _runs(batch) if batch.tentative[rows.start]):
        target, end = int(batch.targets[first]), first + int(kept[first])
        for state in map(states.layer, range(len(states.matrices))):
            matrix, window = _read_slot(state, int(batch.sources[first]))
            for row in range(first, end):
                key = state.keys[row].repeat_interleave(state.shapes.group, dim=0)
                matrix = matrix * state.decays[row, :, None, None] + key[:, :, None] * state.deltas[row, :, None]
            state.matrices[target] = matrix
            state.windows[target] = torch.cat([window, state.inputs[first:end]])[-WINDOW:]


def gated_norm(x: Tensor, mixed: Tensor, gain: Tensor, eps: float) -> Tensor:
    normed = F.rms_norm(x.float().unflatten(1, (-1, len(gain))), gain.shape, gain, eps).flatten(1)
    return normed.mul_(F.silu(mixed[:, -x.shape[1] :].float())).to(x.dtype)


def _runs(batch: StateBatch) -> Iterator[range]:
    start = 0
    for target, rows in groupby(batch.targets[: batch.num_decodes].tolist()):
        end = start + len(list(rows))
        if target >= 0:
            yield range(start, end)
        start = end


def _read_slot(state: DeltaState, slot: int) -> tuple[Tensor, Tensor]:
    if slot < 0:
        return torch.zeros_like(state.matrices[0]), torch.zeros_like(state.windows[0])
    return state.matrices[slot].clone(), state.windows[slot]


def _advance(
    out: Tensor,
    mixed: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    state: DeltaState,
    batch: StateBatch,
    sequence: int,
    tokens: range,
    tentative: bool,
) -> None:
    shapes, rows = state.shapes, slice(tokens.start, tokens.stop)
    matrix, window = _read_slot(state, int(batch.sources[sequence]))
    inputs = torch.cat([window, mixed[rows, : shapes.channels]])
    convolved = F.silu((inputs.float().unfold(0, WINDOW + 1, 1) * weights.taps.T).sum(2))
    q, k, v = convolved.split([shapes.key_width, shapes.key_width, shapes.value_width], dim=1)
    q, k = (_unit_length(each.unflatten(1, (shapes.key_heads, -1))) for each in (q, k))
    queries, keys = (each.repeat_interleave(shapes.group, dim=1)[:, :, None] for each in (q * shapes.key_dim**-0.5, k))
    values = v.unflatten(1, (shapes.value_heads, 1, -1))
    b, a = ba[rows].float().chunk(2, dim=1)
    betas, decays = b.sigmoid(), (weights.decay_rate * F.softplus(a + weights.dt_bias)).exp()

    for index, (token, save) in enumerate(zip(tokens, batch.saves[rows].tolist(), strict=True)):
        matrix *= decays[index, :, None, None]
        delta = betas[index, :, None, None] * (values[index] - keys[index] @ matrix)  # [H, 1, V]
        matrix.addcmul_(keys[index].mT, delta)
        out[token] = (queries[index] @ matrix).flatten()
        if save >= 0:
            state.matrices[save], state.windows[save] = matrix, inputs[index + 1 : index + 1 + WINDOW]
        if tentative:
            state.decays[token], state.keys[token], state.deltas[token] = decays[index], k[index], delta[:, 0]
            state.inputs[token] = inputs[WINDOW + index]
    if not tentative:
        target = int(batch.targets[sequence])
        state.matrices[target], state.windows[target] = matrix, inputs[-WINDOW:]


def _unit_length(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + LENGTH_EPS)
