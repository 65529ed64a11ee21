"""Arithmetic that several kernels share."""

from typing import Any

from numba import float32, int32, int64, uint64

from vl_kernels.cpu.jit.compiler import inline
from vl_kernels.cpu.jit.vectors import fma, maximum, minimum, view

LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23 + 127  # a float32 sum with it is whole, and its last bits are those of an exponent


@inline
def divide_up(a: int, b: int) -> Any:
    """Unsigned, which spares the corrections that Python's division makes for negative numbers."""
    return int64(uint64(a + b - 1) // uint64(b))


@inline
def exponential(x: Any) -> Any:
    """e^x as 2^n e^r, with |r| <= ln 2 / 2 and e^r from its series. It ends in 0 and infinity, and keeps a NaN."""
    x = minimum(89.0, maximum(-88.0, x))
    rounded = fma(x, LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -1.42860682e-6, fma(n, -0.693145752, x))  # ln 2 in two parts, for more than float32's precision
    tail = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(fma(fma(tail, r, 1 / 6), r, 1 / 2), r, 1.0), r, 1.0)
    return series * view(float32, view(int32, rounded) << 23)


@inline
def power_of_two(x: Any) -> Any:
    """2^x for x <= 0, to 2e-7, and exact at 0. It stops at 2^-64, so that no product with it is subnormal, and slow."""
    x = maximum(-64.0, x)
    rounded = x + _ROUNDER
    r = x - (rounded - _ROUNDER)
    tail = fma(fma(r, 0.00132647272, 0.00967151281), r, 0.0555073374)  # a minimax fit for |r| <= 1/2
    series = fma(fma(fma(tail, r, 0.240222421), r, 0.693146978), r, 1.0)
    return series * view(float32, view(int32, rounded) << 23)
