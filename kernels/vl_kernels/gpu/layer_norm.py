"""LayerNorm, fused with the residual add before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.gpu.norm import TILE_ELEMENTS
from vl_kernels.gpu.tiles import ceil_div, power_of_two


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape
    out, columns = torch.empty_like(x), power_of_two(width)
    rows = ceil_div(TILE_ELEMENTS, columns)
    _add_layer_norm[(ceil_div(tokens, rows),)](
        out, x, residual, weight, bias, eps, tokens, width, rows, columns, num_warps=8
    )
    return out, residual


@triton.jit(do_not_specialize=["tokens"])
def _add_layer_norm(
    out, x, residual, weight, bias, eps, tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """One program adds and normalises ROWS whole rows. It rounds the sum first, as torch does. Bound by memory."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    offsets = row * WIDTH + column
    earlier = tl.load(residual + offsets, inside, other=0.0)
    total = (tl.load(x + offsets, inside, other=0.0).to(tl.float32) + earlier.to(tl.float32)).to(earlier.dtype)
    tl.store(residual + offsets, total, inside)
    wide = total.to(tl.float32)
    centred = tl.where(inside, wide - tl.sum(wide, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps)
    gain = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    shift = tl.load(bias + column, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + offsets, centred * scale * gain + shift, inside)
