"""Rounds activations to FP8, alone or in the launch of the norm or the SwiGLU that makes them."""

import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.gpu.norm import normalised_rows
from vl_kernels.gpu.tiles import ceil_div, power_of_two
from vl_kernels.quantized import FP8_BLOCK, FP8_MAX, Fp8Layout, Fp8Rows
from vl_kernels.reference.fp8_rows import LEAST_PEAK

COLUMNS = 2048
_BLOCK, _LARGEST, _LEAST_PEAK = tl.constexpr(FP8_BLOCK), tl.constexpr(FP8_MAX), tl.constexpr(LEAST_PEAK)


def quantize_rows(x: Tensor, layout: Fp8Layout, gated: bool = False) -> Fp8Rows:
    rows = Fp8Rows.empty(x, layout)
    _quantize_rows[len(rows.codes), ceil_div(layout.width, COLUMNS) if layout.by_block else 1](
        rows.codes, rows.scales, x, len(x), x.shape[1] // (1 + gated), layout.width, layout.by_block, gated, COLUMNS,
        num_warps=8,
    )  # fmt: skip
    return rows


def swiglu_fp8(gate_up: Tensor, layout: Fp8Layout) -> Fp8Rows:
    return quantize_rows(gate_up, layout, gated=True)


def rms_norm_fp8(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, layout: Fp8Layout) -> Fp8Rows:
    rows = Fp8Rows.empty(x, layout)
    _rms_norm_fp8[(len(rows.codes),)](
        rows.codes, rows.scales, x, residual, weight, eps, *x.shape, layout.width, layout.by_block,
        power_of_two(layout.width), num_warps=8,
    )  # fmt: skip
    return rows


@triton.jit(do_not_specialize=["tokens"])
def _quantize_rows(
    codes, scales, x, tokens, inputs, width, BY_BLOCK: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr
):
    """One program rounds COLUMNS values by block, or else a token, which it reads twice. Bound by memory."""
    token = tl.program_id(0).to(tl.int64)
    row = x + token * (2 * inputs if GATED else inputs)
    if BY_BLOCK:
        first = tl.program_id(1) * COLUMNS
        _store_blocks(codes, scales, _values(row, first, inputs, token < tokens, GATED, COLUMNS), token, first, width)
    else:
        peaks = tl.zeros((COLUMNS,), tl.float32)
        for first in range(0, inputs, COLUMNS):
            peaks = tl.maximum(peaks, tl.abs(_values(row, first, inputs, True, GATED, COLUMNS)))
        scale = _scale(tl.max(peaks, 0))
        tl.store(scales + token, scale)
        for first in range(0, width, COLUMNS):
            _store_codes(codes, _values(row, first, inputs, True, GATED, COLUMNS) / scale, token, first, width)


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm_fp8(
    codes, scales, x, residual, weight, eps, tokens,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, BY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program normalises and rounds one token. Bound by memory."""
    token = tl.program_id(0).to(tl.int64)
    row = token + tl.zeros((1, 1), tl.int64)
    values = normalised_rows(x, residual, weight, eps, row, tokens, INPUTS, COLUMNS).reshape(COLUMNS)
    if BY_BLOCK:
        _store_blocks(codes, scales, values, token, 0, WIDTH)
    else:
        scale = _scale(tl.max(tl.abs(values), 0))
        tl.store(scales + token, scale)
        _store_codes(codes, values / scale, token, 0, WIDTH)


@triton.jit
def _values(row, first, inputs, live, GATED: tl.constexpr, COLUMNS: tl.constexpr):
    column = first + tl.arange(0, COLUMNS)
    values = tl.load(row + column, (column < inputs) & live, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(row + inputs + column, (column < inputs) & live, other=0.0).to(tl.float32)
        values = values / (1 + tl.exp(-values)) * up
    return values


@triton.jit
def _store_blocks(codes, scales, values, token, first, width):
    BLOCKS: tl.constexpr = values.shape[0] // _BLOCK
    blocks, block = values.reshape(BLOCKS, _BLOCK), first // _BLOCK + tl.arange(0, BLOCKS)
    scale = _scale(tl.max(tl.abs(blocks), 1))
    tl.store(scales + block * tl.num_programs(0) + token, scale, block * _BLOCK < width)
    _store_codes(codes, (blocks / scale[:, None]).reshape(BLOCKS * _BLOCK), token, first, width)


@triton.jit
def _store_codes(codes, scaled, token, first, width):
    column = first + tl.arange(0, scaled.shape[0])
    tl.store(codes + token * width + column, scaled.to(tl.float8e4nv), column < width)


@triton.jit
def _scale(peak):
    return tl.maximum(peak, _LEAST_PEAK) / _LARGEST
