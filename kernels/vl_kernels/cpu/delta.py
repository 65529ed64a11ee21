"""The Gated DeltaNet layer, which jit/delta.py computes."""

import torch
from torch import Tensor

from vl_kernels.cpu.library import address, float_bits, kernel
from vl_kernels.cpu.rows import TASK_FLOATS
from vl_kernels.delta import LENGTH_EPS, DeltaState, DeltaWeights, StateBatch


def decode(out: Tensor, mixed: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: StateBatch) -> None:
    _advance(out, mixed, ba, weights, state, batch, 0, batch.num_decodes)


def prefill(
    out: Tensor, mixed: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: StateBatch
) -> None:
    _advance(out, mixed, ba, weights, state, batch, batch.num_decodes, batch.num_chunks)


def replay(states: DeltaState, batch: StateBatch, kept: Tensor) -> None:
    shapes, (layers, slots), rows = states.shapes, states.matrices.shape[:2], states.decays.shape[1]
    kernel("delta:replay", dtype=states.windows.dtype)(
        batch.num_decodes * layers * shapes.key_heads,
        *(layers, slots, rows, shapes.key_heads, shapes.group, shapes.key_dim, shapes.value_dim),
        *_addresses(states, states.windows.dtype),
        *(address(each, torch.int64) for each in (batch.sources, batch.targets, batch.tentative, kept)),
    )


def gated_norm(x: Tensor, mixed: Tensor, gain: Tensor, eps: float) -> Tensor:
    (tokens, width), stride = x.shape, mixed.shape[1]
    share = TASK_FLOATS // width + 1
    sizes = -(-tokens // share), share, tokens, width, stride, len(gain)
    tensors = address(x, x.dtype), address(mixed, x.dtype), address(gain)
    kernel("delta:gated_norm", dtype=x.dtype)(*sizes, *tensors, float_bits(eps))
    return x


def _advance(
    out: Tensor,
    mixed: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    state: DeltaState,
    batch: StateBatch,
    first: int,
    sequences: int,
) -> None:
    shapes, dtype, ba = state.shapes, out.dtype, ba.float()
    indices = batch.sources, batch.targets, batch.saves, batch.tentative, batch.query_starts
    kernel("delta:advance", dtype=dtype)(
        sequences * shapes.key_heads,
        *(first, batch.num_decodes, mixed.shape[1], shapes.key_heads, shapes.group, shapes.key_dim, shapes.value_dim),
        *(address(out, dtype), address(mixed, dtype)),
        *map(address, (ba, weights.taps, weights.decay_rate, weights.dt_bias)),
        *_addresses(state, dtype),
        *(address(each, torch.int64) for each in indices),
        float_bits(LENGTH_EPS),
    )


def _addresses(state: DeltaState, dtype: torch.dtype) -> tuple[int, ...]:
    journal = map(address, (state.decays, state.keys, state.deltas))
    return address(state.matrices), address(state.windows, dtype), *journal, address(state.inputs, dtype)
