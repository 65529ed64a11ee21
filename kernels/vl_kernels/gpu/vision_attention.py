"""The ViT's attention, over ragged windows and over whole images.

A tile's sides are powers of two, so a head may be held as two tiles: 80 is 64 + 16, where padding would make it 128.
"""

import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.attention import WINDOW
from vl_kernels.batch import Segments
from vl_kernels.gpu.softmax import score_scale, softmax_step
from vl_kernels.gpu.tiles import Tile, dot_width, locate_tile, narrow_dots_race, power_of_two, ragged_grid, tiles_for


def window_attention(qkv: Tensor, segments: Segments, cos: Tensor | None = None, sin: Tensor | None = None) -> Tensor:
    """Given angles, it rotates q and k as it reads them, which saves writing them and reading them again."""
    patches, _, heads, head_dim = qkv.shape
    out = qkv.new_empty(patches, heads * head_dim)
    programs = len(segments.lengths) * heads
    _windows[(programs,)](out, qkv, cos, sin, segments.starts, *_constants(heads, head_dim), WINDOW)
    return out


def full_attention(qkv: Tensor, segments: Segments, tile: Tile | None = None) -> Tensor:
    tile = tile or tiles_for(qkv.device, qkv.dtype).image[0]
    patches, _, heads, head_dim = qkv.shape
    out, count = qkv.new_empty(patches, heads * head_dim), len(segments.lengths)
    constants = _constants(heads, head_dim, may_split=not narrow_dots_race(qkv.device))
    _images[ragged_grid(patches, count, tile.queries), heads](
        out, qkv, segments.starts, count, *constants, tile.queries, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def _constants(heads: int, head_dim: int, may_split: bool = True) -> tuple[float, int, int, int, int]:
    """SCALE, HEADS, HEAD_DIM, FRONT and BACK. BACK is 0 for a head that is one tile."""
    half = power_of_two(head_dim) // 2
    front, back = (half, 16) if may_split and half >= 64 and head_dim <= half + 16 else (dot_width(head_dim), 0)
    return score_scale(head_dim), heads, head_dim, front, back


@triton.jit(do_not_specialize=["starts"])
def _windows(
    out, qkv, cos, sin, starts, SCALE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One program computes one head of one window, in a single tile with a plain softmax. Bound by memory."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    window = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    start = tl.load(starts + window)
    length = (tl.load(starts + window + 1) - start).to(tl.int32)
    if length == 0:
        return
    row = tl.arange(0, ROWS)
    live = row < length
    rows = qkv + (start + row) * (3 * WIDTH) + head * HEAD_DIM
    q_front, q_back = _load_heads(rows, live, HEAD_DIM, FRONT, BACK)
    k_front, k_back = _load_heads(rows + WIDTH, live, HEAD_DIM, FRONT, BACK)
    if cos is not None:
        angles = (start + row) * (HEAD_DIM // 2)
        q_front, k_front = _rotate(q_front, k_front, rows, cos + angles, sin + angles, live, 0, WIDTH, HEAD_DIM)
        if BACK:
            q_back, k_back = _rotate(q_back, k_back, rows, cos + angles, sin + angles, live, FRONT, WIDTH, HEAD_DIM)
    v_front, v_back = _load_heads(rows + 2 * WIDTH, live, HEAD_DIM, FRONT, BACK)
    scores = tl.where(live[None, :], _scores(q_front, q_back, k_front, k_back, BACK) * SCALE, float("-inf"))
    weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
    total = tl.sum(weights, 1)[:, None]
    weights = weights.to(v_front.dtype)
    front = tl.dot(weights, v_front, input_precision="ieee")
    back = tl.dot(weights, v_back, input_precision="ieee") if BACK else front
    targets = out + (start + row) * WIDTH + head * HEAD_DIM
    _store_heads(targets, live, front / total, back / total, HEAD_DIM, FRONT, BACK)


@triton.jit(do_not_specialize=["starts", "images"])
def _images(
    out, qkv, starts, images, SCALE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One program attends QUERIES patches of one head to their whole image. Bound by arithmetic."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    image, first_row = locate_tile(tl.program_id(0), starts, images, 1, QUERIES)
    head = tl.program_id(1)
    start = tl.load(starts + image)
    length = (tl.load(starts + image + 1) - start).to(tl.int32)
    if first_row >= length:
        return
    origin = qkv + start * (3 * WIDTH) + head * HEAD_DIM
    row = first_row + tl.arange(0, QUERIES)
    q_front, q_back = _load_heads(origin + row.to(tl.int64) * (3 * WIDTH), row < length, HEAD_DIM, FRONT, BACK)

    front = tl.full((QUERIES, FRONT), 0.0, tl.float32)
    back = tl.full((QUERIES, BACK), 0.0, tl.float32) if BACK else front
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.full((QUERIES,), 0.0, tl.float32)
    whole = length // KEYS * KEYS
    for first in range(0, whole, KEYS):
        front, back, peak, total = _attend(
            front, back, peak, total, q_front, q_back, origin, first, length,
            SCALE, WIDTH, HEAD_DIM, FRONT, BACK, KEYS, MASKED=False,
        )  # fmt: skip
    if whole < length:
        front, back, peak, total = _attend(
            front, back, peak, total, q_front, q_back, origin, whole, length,
            SCALE, WIDTH, HEAD_DIM, FRONT, BACK, KEYS, MASKED=True,
        )  # fmt: skip
    targets = out + (start + row) * WIDTH + head * HEAD_DIM
    _store_heads(targets, row < length, front / total[:, None], back / total[:, None], HEAD_DIM, FRONT, BACK)


@triton.jit
def _attend(
    front, back, peak, total, q_front, q_back, origin, first, length, SCALE: tl.constexpr, WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Folds KEYS patches into the running softmax. Only the last tile of an image needs a mask."""
    position = first + tl.arange(0, KEYS)
    live = position < length if MASKED else tl.full((KEYS,), True, tl.int1)
    rows = origin + position.to(tl.int64) * (3 * WIDTH)
    k_front, k_back = _load_heads(rows + WIDTH, live, HEAD_DIM, FRONT, BACK)
    scores = tl.where(live[None, :], _scores(q_front, q_back, k_front, k_back, BACK), float("-inf"))
    weights, decay, peak, total = softmax_step(scores, peak, total, SCALE)
    v_front, v_back = _load_heads(rows + 2 * WIDTH, live, HEAD_DIM, FRONT, BACK)
    weights = weights.to(v_front.dtype)
    front = tl.dot(weights, v_front, front * decay, input_precision="ieee")
    if BACK:
        back = tl.dot(weights, v_back, back * decay, input_precision="ieee")
    return front, back, peak, total


@triton.jit
def _scores(q_front, q_back, k_front, k_back, BACK: tl.constexpr):
    """Two dots that are chained through one accumulator are miscompiled for sm_100 (triton-lang/triton#10821).

    Triton would turn a plain sum of two dots into such a chain, and leaves an `fma` alone.
    """
    scores = tl.dot(q_front, tl.trans(k_front), input_precision="ieee")
    if BACK:
        scores = tl.fma(tl.dot(q_back, tl.trans(k_back), input_precision="ieee"), 1.0, scores)
    return scores


@triton.jit
def _rotate(q, k, rows, cos, sin, live, FIRST: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr):
    """The tiles of q and k that begin at dimension FIRST. Each value turns with the one half a head away."""
    HALF: tl.constexpr = HEAD_DIM // 2
    RUN: tl.constexpr = min(HALF & -HALF, 8)  # so many neighbours stay in one half, and are loaded together
    dim = FIRST + tl.arange(0, q.shape[1])
    angle = tl.max_contiguous(tl.multiple_of(dim % HALF, RUN), RUN)[None, :]
    partner = tl.max_contiguous(tl.multiple_of((dim + HALF) % HEAD_DIM, RUN), RUN)[None, :]
    inside = live[:, None] & (dim < HEAD_DIM)[None, :]
    cosine = tl.load(cos[:, None] + angle, inside, other=0.0)
    sine = tl.load(sin[:, None] + angle, inside, other=0.0) * tl.where(dim < HALF, -1.0, 1.0)[None, :]
    q_partners = tl.load(rows[:, None] + partner, inside, other=0.0)
    k_partners = tl.load(rows[:, None] + WIDTH + partner, inside, other=0.0)
    return (q * cosine + q_partners * sine).to(q.dtype), (k * cosine + k_partners * sine).to(k.dtype)


@triton.jit
def _load_heads(rows, live, HEAD_DIM: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr):
    """Without BACK, the second tile is the first again, and is not used."""
    front_dim = tl.arange(0, FRONT)[None, :]
    front = tl.load(rows[:, None] + front_dim, live[:, None] & (front_dim < HEAD_DIM), other=0.0)
    back = front
    if BACK:
        back_dim = FRONT + tl.arange(0, BACK)[None, :]
        back = tl.load(rows[:, None] + back_dim, live[:, None] & (back_dim < HEAD_DIM), other=0.0)
    return front, back


@triton.jit
def _store_heads(rows, live, front, back, HEAD_DIM: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr):
    front_dim = tl.arange(0, FRONT)[None, :]
    tl.store(rows[:, None] + front_dim, front, live[:, None] & (front_dim < HEAD_DIM))
    if BACK:
        back_dim = FRONT + tl.arange(0, BACK)[None, :]
        tl.store(rows[:, None] + back_dim, back, live[:, None] & (back_dim < HEAD_DIM))
