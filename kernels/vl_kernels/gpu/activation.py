"""SwiGLU."""

import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.gpu.dependent_launch import await_previous_kernel
from vl_kernels.gpu.tiles import ceil_div, power_of_two

TILE_ELEMENTS = 2048


def swiglu(gate_up: Tensor, pdl: bool = False) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    columns = min(power_of_two(width), 512)
    rows = TILE_ELEMENTS // columns
    grid = ceil_div(tokens, rows), ceil_div(width, columns)
    _swiglu[grid](out, gate_up, tokens, width, rows, columns, pdl, launch_pdl=pdl)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(out, gate_up, tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr):
    """One program computes a ROWS x COLUMNS tile of the output. Bound by memory."""
    await_previous_kernel(PDL)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < tokens) & (column < WIDTH)
    gate = tl.load(gate_up + row * (2 * WIDTH) + column, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + row * (2 * WIDTH) + WIDTH + column, inside, other=0.0)
    silu = (gate / (1 + tl.exp(-gate))).to(up.dtype)  # transformers rounds here
    tl.store(out + row * WIDTH + column, silu.to(tl.float32) * up.to(tl.float32), inside)
