"""Feed-forward blocks, and a way to run one over many rows in little memory."""

from collections.abc import Callable

from torch import Tensor

from vl_engine.layers.linear import Activations, ColumnParallelLinear, RowParallelLinear, aligned_size
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_kernels import LoraRows


class GatedMLP(Module):
    """down(silu(gate(x)) * up(x))"""

    def __init__(self, context: LayerContext, name: str, width: int, inner: int, *, bias: bool) -> None:
        shard = context.tp.share_groups(inner, context.linear_method.input_multiple)
        halves = {f"{name}.{kind}_proj": (inner, (shard,)) for kind in ("gate", "up")}
        self.gate_up_proj = ColumnParallelLinear(context, width, halves, bias=bias, aligned=True)
        self.down_proj = RowParallelLinear(context, f"{name}.down_proj", inner, width, shard, bias=bias, aligned=True)
        local = aligned_size(len(shard))
        self.peak_values = max(3 * local, local + width)  # alive at once for each row, besides the input

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._swiglu, self._swiglu_fp8 = context.kernels.swiglu, context.kernels.swiglu_fp8

    def __call__(self, x: Activations, adapters: LoraRows | None = None, slots: Tensor | None = None) -> Tensor:
        """Only a `SparseMLP`, which is called alike, has a use for the rows' `slots`."""
        return self.down_proj(self._hidden(x, adapters), adapters)

    def partial_sum(self, x: Tensor, adapters: LoraRows | None = None) -> Tensor:
        """Without the all-reduce."""
        return self.down_proj.partial_sum(self._hidden(x, adapters), adapters)

    def _hidden(self, x: Activations, adapters: LoraRows | None) -> Activations:
        gate_up = self.gate_up_proj(x, adapters)
        layout = self.down_proj.fp8_layout(gate_up, adapters)
        return self._swiglu_fp8(gate_up, layout) if layout else self._swiglu(gate_up)


class MLP(Module):
    """down(activation(up(x))), with biases. The activation makes at most one new tensor."""

    def __init__(
        self,
        context: LayerContext,
        names: tuple[str, str],
        sizes: tuple[int, int, int],  # input, inner, output
        activation: Callable[[Tensor], Tensor] | None = None,  # None: GELU by tanh, which has a kernel
    ) -> None:
        inputs, inner, outputs = sizes
        shard = context.tp.share(inner)
        self.up_proj = ColumnParallelLinear(context, inputs, {names[0]: (inner, (shard,))}, bias=True)
        self.down_proj = RowParallelLinear(context, names[1], inner, outputs, shard, bias=True)
        self.peak_values = len(shard) + max(len(shard), outputs)  # alive at once for each row, besides the input
        self._given_activation = activation

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._activation = self._given_activation or context.kernels.gelu_tanh

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self._activation(self.up_proj(x)))


def in_row_chunks(layer: Callable[[Tensor], Tensor], x: Tensor, rows: int) -> Tensor:
    """`layer(x)`, where each row's result depends on that row alone, computed `rows` at a time."""
    if len(x) <= rows:
        return layer(x)
    out = None
    for start in range(0, len(x), rows):
        part = layer(x[start : start + rows])
        if out is None:
            out = part.new_empty((len(x), part.shape[1]))
        out[start : start + rows] = part
        del part  # or it would stay alive through the next chunk's peak
    assert out is not None
    return out


def row_chunks(total: int, rows: int) -> list[int]:
    """The sizes of the chunks that `in_row_chunks` takes."""
    return [min(rows, total - start) for start in range(0, total, rows)]


def chunked_peak_values(total: int, rows: int, peak_values: int, outputs: int) -> int:
    """The most values that `in_row_chunks` holds at once, for a layer that holds `peak_values` for each row."""
    first, *later = row_chunks(total, rows)
    if not later:
        return first * peak_values
    return max(first * peak_values, total * outputs + max(first * outputs, later[0] * peak_values))
