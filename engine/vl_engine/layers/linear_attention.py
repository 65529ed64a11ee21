"""Gated DeltaNet: attention that keeps a state of fixed size for a sequence, in place of keys and values."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.layers.linear import Activations, ColumnParallelLinear, RowParallelLinear
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.layers.rotary import CosSin
from vl_engine.layers.tensors import TensorSpec, TensorSpecs
from vl_kernels.delta import DeltaWeights
from vl_kernels.delta_shapes import WINDOW, DeltaShapes


class DeltaRule(Module):
    """All of the layer between its projections. A rank has whole key heads, with their value heads."""

    cache_spec: DeltaShapes

    def __init__(self, tp: TensorParallelRank, name: str, shapes: DeltaShapes, eps: float) -> None:
        heads = tp.share(shapes.value_heads)
        self.cache_spec = DeltaShapes(shapes.key_heads // tp.size, len(heads), shapes.key_dim, shapes.value_dim)
        by_head = TensorSpec((shapes.value_heads,), 0, (heads,), torch.float32)
        taps = TensorSpec((shapes.channels, 1, WINDOW + 1), 0, _channels(tp, shapes), torch.float32)
        self._eps, self._specs = (
            eps,
            {
                f"{name}.conv1d.weight": taps,
                f"{name}.A_log": dataclasses.replace(by_head, dummy_value=-3.0),  # so that dummy heads remember
                f"{name}.dt_bias": by_head,
                f"{name}.norm.weight": TensorSpec((shapes.value_dim,), dtype=torch.float32),
            },
        )

    def tensors(self) -> TensorSpecs:
        return self._specs

    def kernel_sizes(self) -> dict[str, Any]:
        return {"delta": self.cache_spec}

    def workspace_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        return self.cache_spec.workspace_bytes(tokens, dtype.itemsize)

    def load(self, context: LoadContext) -> None:
        taps, a_log, dt_bias, self._gain = map(context.read, self._specs)
        self._kernels, self._weights = context.kernels, DeltaWeights(taps[:, 0].T.contiguous(), -a_log.exp(), dt_bias)

    def __call__(self, qkvz: Tensor, ba: Tensor, batch: ForwardBatch) -> Tensor:
        assert batch.state_cache and batch.states
        x = self._kernels.gated_delta(qkvz, ba, self._weights, batch.state_cache[self], batch.states)
        return self._kernels.gated_norm(x, qkvz, self._gain, self._eps)


class GatedDeltaNet(Module):
    """Quantised releases leave the two small projections as they are, so those are a product of their own."""

    def __init__(
        self, context: LayerContext, name: str, width: int, shapes: DeltaShapes, eps: float, is_last: bool
    ) -> None:
        tp, self._is_last = context.tp, is_last
        heads, values = tp.share(shapes.value_heads), tp.share(shapes.value_heads, shapes.value_dim)
        wide = {
            f"{name}.in_proj_qkv": (shapes.channels, _channels(tp, shapes)),
            f"{name}.in_proj_z": (shapes.value_width, (values,)),
        }
        gates = {f"{name}.in_proj_{gate}": (shapes.value_heads, (heads,)) for gate in "ba"}
        unpacked = dataclasses.replace(context, linear_method=context.linear_method.dequantizing())
        self.in_proj_qkvz = ColumnParallelLinear(context, width, wide, bias=False)
        self.in_proj_ba = ColumnParallelLinear(unpacked, width, gates, bias=False)
        self.rule = DeltaRule(tp, name, shapes, eps)
        self.out_proj = RowParallelLinear(context, f"{name}.out_proj", shapes.value_width, width, values, bias=False)
        # Alive at once for each row, besides the input.
        self.peak_values = self.rule.cache_spec.channels + 2 * (len(values) + len(heads))

    def __call__(self, x: Activations, rope: CosSin, batch: ForwardBatch) -> Tensor:
        """Positions play no part. As in attention, the last layer returns only the rows whose logits are wanted."""
        qkvz, ba = self.in_proj_qkvz(x, batch.adapters), self.in_proj_ba(x, batch.adapters)
        x = self.rule(qkvz.contiguous(), ba.contiguous(), batch)
        if self._is_last:
            return self.out_proj(batch.select_logits_rows(x), batch.logits_adapters)
        return self.out_proj(x, batch.adapters)


def _channels(tp: TensorParallelRank, shapes: DeltaShapes) -> tuple[range, ...]:
    """A rank's part of q, of k and of v."""
    keys, values = tp.share(shapes.key_heads, shapes.key_dim), tp.share(shapes.value_heads, shapes.value_dim)
    parts = (keys, 0), (keys, shapes.key_width), (values, 2 * shapes.key_width)
    return tuple(range(part.start + offset, part.stop + offset) for part, offset in parts)
