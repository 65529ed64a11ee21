"""Rotary embeddings: the decoder's, fused with its QK norm and its write to the KV cache, and the ViT's."""

import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.batch import INT8_MAX, SMALLEST_PEAK, Int8Pages, QKNorm
from vl_kernels.gpu.dependent_launch import await_previous_kernel
from vl_kernels.gpu.tiles import ceil_div, power_of_two

TILE_ELEMENTS = 2048


def rope_and_cache(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    norm: QKNorm | None = None,
    pdl: bool = False,
) -> Tensor:
    tokens, width = qkv.shape
    kv_heads, pages, page_size, head_dim = k_cache.shape
    all_heads = width // head_dim
    heads = all_heads - 2 * kv_heads
    columns = power_of_two(head_dim // 2)
    rows = TILE_ELEMENTS // columns
    _rope_and_cache[(ceil_div(tokens * all_heads, rows),)](
        qkv, cos, sin, slots, k_cache, v_cache, *_norm_arguments(norm), tokens, pages * page_size,
        heads, kv_heads, head_dim // 2, rows, columns, pdl, num_warps=8, launch_pdl=pdl,
    )  # fmt: skip
    return qkv.view(tokens, all_heads, head_dim)[:, :heads]


def rope_and_quantize(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    k_cache: Int8Pages,
    v_cache: Int8Pages,
    key_ranges: Tensor,
    norm: QKNorm | None = None,
) -> Tensor:
    tokens, width = qkv.shape
    kv_heads, pages, page_size, head_dim = k_cache.shape
    all_heads = width // head_dim
    heads = all_heads - 2 * kv_heads
    columns = power_of_two(head_dim // 2)
    rows = TILE_ELEMENTS // columns
    _rope_and_quantize[(ceil_div(tokens * all_heads, rows),)](
        qkv, cos, sin, slots, k_cache.codes, k_cache.scales, v_cache.codes, v_cache.scales, key_ranges,
        *_norm_arguments(norm), tokens, pages * page_size,
        heads, kv_heads, head_dim // 2, rows, columns, INT8_MAX, SMALLEST_PEAK, num_warps=8,
    )  # fmt: skip
    return qkv.view(tokens, all_heads, head_dim)[:, :heads]


def vision_rope(qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    patches, _, heads, head_dim = qkv.shape
    columns = power_of_two(head_dim // 2)
    rows = TILE_ELEMENTS // columns
    _vision_rope[(ceil_div(patches * 2 * heads, rows),)](
        qkv, cos, sin, patches, heads, head_dim // 2, rows, columns, num_warps=8
    )


def _norm_arguments(norm: QKNorm | None) -> tuple[Tensor | None, float]:
    """Triton compiles the norm away if its gains are None."""
    return (norm.gains, float(norm.eps)) if norm else (None, 0.0)


@triton.jit(do_not_specialize=["slots", "tokens", "cache_slots"])
def _rope_and_cache(
    qkv, cos, sin, slots, k_cache, v_cache, gains, eps, tokens, cache_slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One program takes ROWS heads of qkv: a query is normalised and rotated in place, a key likewise into its slot,
    and a value is copied to its slot. Bound by memory."""
    await_previous_kernel(PDL)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token = (row // (HEADS + 2 * KV_HEADS)).to(tl.int64)
    head = row % (HEADS + 2 * KV_HEADS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < HALF)
    source = qkv + row.to(tl.int64) * (2 * HALF) + column
    low = tl.load(source, inside, other=0.0)
    high = tl.load(source + HALF, inside, other=0.0)
    normed_low, normed_high = low, high
    if gains is not None:
        own_gains = gains + (head >= HEADS).to(tl.int32) * (2 * HALF) + column
        normed_low, normed_high = _normalise(low, high, own_gains, eps, inside, HALF)
    turned_low, turned_high = _rotate(normed_low, normed_high, cos, sin, token * HALF + column, inside)

    is_query = inside & (head < HEADS)
    tl.store(source, turned_low, is_query)
    tl.store(source + HALF, turned_high, is_query)

    slot = tl.load(slots + token, token < tokens, other=-1)
    target = (((head - HEADS) % KV_HEADS).to(tl.int64) * cache_slots + slot) * (2 * HALF) + column
    is_key = inside & (slot >= 0) & (head >= HEADS) & (head < HEADS + KV_HEADS)
    tl.store(k_cache + target, turned_low, is_key)
    tl.store(k_cache + target + HALF, turned_high, is_key)

    is_value = inside & (slot >= 0) & (head >= HEADS + KV_HEADS)
    tl.store(v_cache + target, low, is_value)
    tl.store(v_cache + target + HALF, high, is_value)


@triton.jit(do_not_specialize=["slots", "tokens", "cache_slots"])
def _rope_and_quantize(
    qkv, cos, sin, slots, k_codes, k_scales, v_codes, v_scales, key_ranges, gains, eps, tokens, cache_slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    LARGEST: tl.constexpr, SMALLEST: tl.constexpr,
):  # fmt: skip
    """As `_rope_and_cache`, but a key or a value is rounded to 8 bits on its way. Bound by memory."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token = (row // (HEADS + 2 * KV_HEADS)).to(tl.int64)
    head = row % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    kv_head = tl.where(is_query, head // (HEADS // KV_HEADS), (head - HEADS) % KV_HEADS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < HALF)
    source = qkv + row.to(tl.int64) * (2 * HALF) + column
    low = tl.load(source, inside, other=0.0)
    high = tl.load(source + HALF, inside, other=0.0)
    normed_low, normed_high = low, high
    if gains is not None:
        own_gains = gains + (head >= HEADS).to(tl.int32) * (2 * HALF) + column
        normed_low, normed_high = _normalise(low, high, own_gains, eps, inside, HALF)
    turned_low, turned_high = _rotate(normed_low, normed_high, cos, sin, token * HALF + column, inside)
    centres = key_ranges + kv_head * (2 * HALF) + column
    low_width = tl.load(centres + KV_HEADS * 2 * HALF, inside, other=1.0)
    high_width = tl.load(centres + KV_HEADS * 2 * HALF + HALF, inside, other=1.0)
    tl.store(source, turned_low * low_width, inside & is_query)
    tl.store(source + HALF, turned_high * high_width, inside & is_query)

    key_low = (turned_low - tl.load(centres, inside, other=0.0)) / low_width
    key_high = (turned_high - tl.load(centres + HALF, inside, other=0.0)) / high_width
    new_low = tl.where(is_value, low.to(tl.float32), key_low)
    new_high = tl.where(is_value, high.to(tl.float32), key_high)
    scale = tl.maximum(tl.max(tl.maximum(tl.abs(new_low), tl.abs(new_high)), 1, keep_dims=True), SMALLEST) / LARGEST
    low_codes, high_codes = tl.floor(new_low / scale + 0.5).to(tl.int8), tl.floor(new_high / scale + 0.5).to(tl.int8)
    slot = tl.load(slots + token, token < tokens, other=-1)
    place = kv_head.to(tl.int64) * cache_slots + slot
    _store_head(
        k_codes, k_scales, place, column, low_codes, high_codes, scale, (slot >= 0) & ~is_query & ~is_value, HALF
    )
    _store_head(v_codes, v_scales, place, column, low_codes, high_codes, scale, (slot >= 0) & is_value, HALF)


@triton.jit
def _store_head(codes, scales, place, column, low, high, scale, wanted, HALF: tl.constexpr):
    tl.store(scales + place, scale, wanted)
    tl.store(codes + place * (2 * HALF) + column, low, wanted & (column < HALF))
    tl.store(codes + place * (2 * HALF) + HALF + column, high, wanted & (column < HALF))


@triton.jit(do_not_specialize=["patches"])
def _vision_rope(
    qkv, cos, sin, patches, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """One program rotates ROWS query or key heads in place. Bound by memory."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    patch = (row // (2 * HEADS)).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (patch < patches) & (column < HALF)
    source = qkv + (patch * (3 * HEADS) + row % (2 * HEADS)) * (2 * HALF) + column
    low = tl.load(source, inside, other=0.0)
    high = tl.load(source + HALF, inside, other=0.0)
    turned_low, turned_high = _rotate(low, high, cos, sin, patch * HALF + column, inside)
    tl.store(source, turned_low, inside)
    tl.store(source + HALF, turned_high, inside)


@triton.jit
def _normalise(low, high, gains, eps, inside, HALF: tl.constexpr):
    wide_low = low.to(tl.float32)
    wide_high = high.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide_low * wide_low + wide_high * wide_high, 1, keep_dims=True) / (2 * HALF) + eps)
    low_gain = tl.load(gains, inside, other=0.0).to(tl.float32)
    high_gain = tl.load(gains + HALF, inside, other=0.0).to(tl.float32)
    return wide_low * scale * low_gain, wide_high * scale * high_gain


@triton.jit
def _rotate(low, high, cos, sin, offsets, inside):
    cosine = tl.load(cos + offsets, inside, other=0.0)
    sine = tl.load(sin + offsets, inside, other=0.0)
    wide_low = low.to(tl.float32)
    wide_high = high.to(tl.float32)
    return wide_low * cosine - wide_high * sine, wide_high * cosine + wide_low * sine
