"""RMSNorm, alone and fused with a residual add."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.gpu.dependent_launch import await_previous_kernel
from vl_kernels.gpu.tiles import ceil_div, power_of_two

TILE_ELEMENTS = 4096


def rms_norm(x: Tensor, weight: Tensor, eps: float, pdl: bool = False) -> Tensor:
    return _launch(x, None, weight, eps, pdl)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, pdl: bool = False) -> tuple[Tensor, Tensor]:
    return _launch(x, residual, weight, eps, pdl), residual


def _launch(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, pdl: bool) -> Tensor:
    tokens, width = x.shape
    out = torch.empty_like(x)
    columns = power_of_two(width)
    rows = ceil_div(TILE_ELEMENTS, columns)
    _rms_norm[(ceil_div(tokens, rows),)](
        out, x, residual, weight, eps, tokens, width, rows, columns, pdl, num_warps=8, launch_pdl=pdl
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm(
    out,
    x,
    residual,
    weight,
    eps,
    tokens,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    """One program normalises ROWS whole rows. Bound by memory."""
    await_previous_kernel(PDL)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    values = normalised_rows(x, residual, weight, eps, row, tokens, WIDTH, COLUMNS)
    tl.store(out + row * WIDTH + column, values, (row < tokens) & (column < WIDTH))


@triton.jit
def normalised_rows(x, residual, weight, eps, row, tokens, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """float32 [rows, COLUMNS], with zeros outside x. It updates the residual, and rounds where transformers does."""
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    offsets = row * WIDTH + column
    gain = tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    values = tl.load(x + offsets, inside, other=0.0)
    if residual is not None:
        earlier = tl.load(residual + offsets, inside, other=0.0)
        values = (values.to(tl.float32) + earlier.to(tl.float32)).to(values.dtype)
        tl.store(residual + offsets, values, inside)
    wide = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + eps)
    return (wide * scale[:, None]).to(weight.dtype.element_ty).to(tl.float32) * gain
