"""The kernels that take one token at a time. Memory bounds them, and each makes one pass where torch makes several.

A task is a run of `share` tokens.
"""

import math
from typing import Any

from numba import float32

from vl_kernels.cpu.host import LANES
from vl_kernels.cpu.jit.compiler import inline
from vl_kernels.cpu.jit.functions import exponential
from vl_kernels.cpu.jit.vectors import Activations, Floats, Longs, fma, load_first, splat, store_first, sum_of

_GELU_FACTOR = -2 * math.sqrt(2 / math.pi)


@inline
def _inverse_rms(row: Activations, width: int, eps: float) -> Any:
    squares = splat(0, LANES)
    for at in range(0, width, LANES):
        values = load_first(row + at, width - at, LANES)
        squares = fma(values, values, squares)
    return float32(1 / math.sqrt(sum_of(squares) / width + eps))


@inline
def _normalise(out: Activations, row: Activations, weight: Floats, rounds: int, width: int, eps: float) -> None:
    """If it `rounds`, it does so before the weight too, as transformers does with a weight in bfloat16."""
    scale = _inverse_rms(row, width, eps)
    for at in range(0, width, LANES):
        left = width - at
        normed = load_first(row + at, left, LANES) * scale
        if rounds:
            store_first(out + at, left, normed)
            normed = load_first(out + at, left, LANES)
        store_first(out + at, left, normed * load_first(weight + at, left, LANES))


def rms_norm(
    task: int,
    share: int,
    tokens: int,
    width: int,
    out: Activations,
    x: Activations,
    adds: int,
    total: Activations,
    weight: Floats,
    rounds: int,
    eps: float,
) -> None:
    """Normalises `total`. If it `adds`, x is first added to that."""
    for token in range(task * share, min((task + 1) * share, tokens)):
        row, added = total + token * width, x + token * width
        for at in range(0, width if adds else 0, LANES):
            left = width - at
            store_first(row + at, left, load_first(row + at, left, LANES) + load_first(added + at, left, LANES))
        _normalise(out + token * width, row, weight, rounds, width, eps)


def swiglu(task: int, share: int, tokens: int, width: int, out: Activations, gate_up: Activations) -> None:
    for token in range(task * share, min((task + 1) * share, tokens)):
        for at in range(0, width, LANES):
            place, left = gate_up + (2 * token * width + at), width - at
            gate, up = load_first(place, left, LANES), load_first(place + width, left, LANES)
            store_first(out + (token * width + at), left, gate / (1.0 + exponential(gate * -1.0)) * up)


def gelu_tanh(task: int, share: int, tokens: int, width: int, x: Activations) -> None:
    """In place. (1 + tanh(u)) / 2 is 1 / (1 + e^(-2 u))."""
    end = min((task + 1) * share, tokens) * width
    for at in range(task * share * width, end, LANES):
        value = load_first(x + at, end - at, LANES)
        exponent = fma(value * value, 0.044715 * _GELU_FACTOR, _GELU_FACTOR) * value
        store_first(x + at, end - at, value / (1.0 + exponential(exponent)))


@inline
def _rotate(head: Activations, cos: Floats, sin: Floats, half: int) -> None:
    for at in range(0, half, LANES):
        left = half - at
        low, high = load_first(head + at, left, LANES), load_first(head + (half + at), left, LANES)
        cosines, sines = load_first(cos + at, left, LANES), load_first(sin + at, left, LANES)
        store_first(head + at, left, low * cosines - high * sines)
        store_first(head + (half + at), left, high * cosines + low * sines)


def vision_rope(
    task: int, share: int, patches: int, heads: int, head_dim: int, qkv: Activations, cos: Floats, sin: Floats
) -> None:
    half = head_dim // 2
    for patch in range(task * share, min((task + 1) * share, patches)):
        for head in range(2 * heads):
            _rotate(qkv + (3 * heads * patch + head) * head_dim, cos + patch * half, sin + patch * half, half)


def rope_and_cache(
    task: int,
    share: int,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    cache_slots: int,
    qkv: Activations,
    cos: Floats,
    sin: Floats,
    slots: Longs,
    keys: Activations,
    values: Activations,
    has_norm: int,
    gains: Floats,
    rounds: int,
    eps: float,
) -> None:
    """`gains` are the queries' and then the keys'."""
    half = head_dim // 2
    for token in range(task * share, min((task + 1) * share, tokens)):
        for head in range(heads + kv_heads):
            own = qkv + (token * (heads + 2 * kv_heads) + head) * head_dim
            if has_norm:
                _normalise(own, own, gains + (0 if head < heads else head_dim), rounds, head_dim, eps)
            _rotate(own, cos + token * half, sin + token * half, half)
            if head >= heads and slots[token] >= 0:
                place, value = ((head - heads) * cache_slots + slots[token]) * head_dim, own + kv_heads * head_dim
                for at in range(0, head_dim, LANES):
                    left = head_dim - at
                    store_first(keys + (place + at), left, load_first(own + at, left, LANES))
                    store_first(values + (place + at), left, load_first(value + at, left, LANES))
