"""Test cases for the attention kernels at a model's shapes: small ones for any device, and large ones to time on a GPU.

Pages are shuffled, and whatever a kernel must not read is NaN: unwritten slots, padding queries and padding patches.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vl_kernels.attention import WINDOW
from vl_kernels.batch import Int8Pages, PagedBatch, Pages, Segments, kv_cache_shape
from vl_kernels.device import programs_to_fill
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import KernelCase, NamedTensors, RandomInputs
from vl_kernels.sharing import Group, sharing_table

QUERY_SCALE = 2  # for scores sharp enough that one wrong key shows
MAX_CACHE_TOKENS = 2**17  # more than any L2 cache holds. Beyond it, sequences share pages


def decode(target: KernelTarget) -> Iterator[KernelCase]:
    lengths = (1, 16, 17, 128, 129, 0, 1100) if target.platform == "cuda" else (17, 0, 131)
    yield paged_case("ragged decodes", target, decodes=lengths)
    draft = range(315, 324) if target.platform == "cuda" else range(263, 266)
    yield paged_case("a shared prefix and drafts", target, decodes=(258, 5, 6, *draft, 0), prefix=256)
    if target.platform == "cpu":
        yield paged_case("a context that threads share", target, decodes=(600,))
    else:
        count = -(-programs_to_fill(target.device) // target.shapes.kv_heads)
        crowd = (70, 0, *(1 + 7 * seq % 16 for seq in range(count - 2)))
        yield paged_case("decodes that fill the card", target, decodes=crowd)


def prefill(target: KernelTarget) -> Iterator[KernelCase]:
    chunks = ((0, 150), (77, 1), (128, 64), (261, 19)) if target.platform == "cuda" else ((0, 3), (67, 34))
    yield paged_case("chunks after a decode", target, decodes=(5,), chunks=chunks)
    yield paged_case("a padded batch", target, decodes=(5,), chunks=((0, 0), (14, 6), (0, 0)), padding=3)


def window(target: KernelTarget) -> Iterator[KernelCase]:
    yield vision_case("ragged windows", target, (WINDOW, 12))
    yield vision_case("padded windows", target, (20, 0), bound=WINDOW)


def rotary_windows(target: KernelTarget) -> Iterator[KernelCase]:
    def call(patches: int, kernel: Any, qkv: Tensor, segments: Segments, *angles: Tensor) -> NamedTensors:
        return {"the output": kernel(qkv, segments, *angles)[:patches].unflatten(1, qkv.shape[2:])}

    for case in window(target):
        qkv, segments = case.inputs
        qkv[:, 0] /= QUERY_SCALE  # rotated heads are rounded once more, which sharper scores would magnify
        angles = RandomInputs(target.dtype).cos_and_sin(len(qkv), target.shapes.vision_head_dim)
        yield KernelCase(case.name, partial(call, int(segments.starts[-1])), (qkv, segments, *angles))


def full(target: KernelTarget) -> Iterator[KernelCase]:
    yield vision_case("ragged images", target, (132, 4, 256, 68) if target.platform == "cuda" else (4, 132))
    yield vision_case("padded images", target, (0, 68), bound=2 * WINDOW)


def decode_timing(target: KernelTarget) -> Iterator[KernelCase]:
    for count, longest in (16, 24000), (160, 4000):
        lengths = [longest // 2 + 997 * seq % (longest // 2) for seq in range(count)]
        yield paged_case(f"{count} decodes", target, decodes=lengths, large=True)


def prefill_timing(target: KernelTarget) -> Iterator[KernelCase]:
    yield paged_case("a long prompt", target, chunks=((0, 8000),), large=True)
    chunks = (4000, 1000), (0, 2700), (300, 4400), (2700, 40)
    yield paged_case("a mixed step", target, decodes=(9, 70), chunks=chunks, large=True)


def full_timing(target: KernelTarget) -> Iterator[KernelCase]:
    yield vision_case("a 1080p image", target, (10764,), large=True)
    yield vision_case("several images", target, (1024, 4784, 3072, 196), large=True)


def paged_case(
    name: str,
    target: KernelTarget,
    decodes: Sequence[int] = (),
    chunks: Sequence[tuple[int, int]] = (),
    padding: int = 0,
    large: bool = False,
    prefix: int = 0,
) -> KernelCase:
    """Decodes of given lengths, and chunks of (past, new) tokens. A graph's batch has `padding` decodes and tokens.

    With a `prefix`, all longer decodes share it, and decodes of consecutive lengths are one sequence's draft.
    """
    shapes, page_size = target.shapes, target.shapes.page_size
    random = RandomInputs(target.dtype, target.device if large else "cpu")
    lengths = [*decodes, *[0] * padding, *(past + new for past, new in chunks)]
    starts = [*range(len(decodes) + padding), *accumulate((new for _, new in chunks), initial=len(decodes))]
    tokens = starts[-1]

    needed = [-(-length // page_size) for length in lengths]
    pages = min(sum(needed), MAX_CACHE_TOKENS // page_size)
    caches = random.normal(2, *kv_cache_shape(pages + 1, page_size, shapes.kv_heads, shapes.head_dim))
    caches[:, :, 0] = torch.nan  # what the table's unused entries point to
    table = torch.zeros(len(lengths), max(needed) + 1, dtype=torch.int32, device=random.device)
    order = 1 + random.permutation(sum(needed)) % pages
    for seq, own in enumerate(order.split(needed)):
        table[seq, : len(own)] = own
        if pages == sum(needed) and lengths[seq] % page_size:
            caches[:, :, int(own[-1]), lengths[seq] % page_size :] = torch.nan

    sharing = _share(table, decodes, prefix, page_size) if prefix else None

    qkv = random.normal(tokens + padding, shapes.heads + 2 * shapes.kv_heads, shapes.head_dim, scale=QUERY_SCALE)
    qkv[tokens:] = torch.nan
    out = random.normal(tokens + padding, shapes.heads * shapes.head_dim)
    batch = PagedBatch(
        table,
        torch.tensor(lengths, device=random.device),
        torch.tensor(starts, device=random.device),
        num_decodes=len(decodes) + padding,
        max_query_len=max((new for _, new in chunks), default=0),
        chunks=None if padding else tuple((new, past + new) for past, new in chunks),
        sharing=sharing,
    )
    stored = Int8Pages.of(caches) if shapes.int8_kv_cache else caches  # NaN stays in the scales
    return KernelCase(name, partial(_call_paged, shapes.heads, tokens, large), (out, qkv, stored, batch))


def _share(table: Tensor, lengths: Sequence[int], prefix: int, page_size: int) -> Tensor:
    """Rewrites the page table so that the decodes share pages, and returns their sharing table."""
    ends = np.flatnonzero(np.diff(lengths, append=-1) != 1) + 1
    sizes, members = (
        np.diff(ends, prepend=0),
        [run for run, end in enumerate(ends.tolist()) if lengths[end - 1] > prefix],
    )
    for run, (end, size) in enumerate(zip(ends.tolist(), sizes.tolist(), strict=True)):
        if run in members:
            table[end - 1, : prefix // page_size] = table[int(ends[members[0]]) - 1, : prefix // page_size]
        table[end - size : end - 1] = table[end - 1]
    return torch.from_numpy(sharing_table(sizes, [Group(prefix, members)])).to(table.device)


def vision_case(
    name: str, target: KernelTarget, lengths: tuple[int, ...], bound: int = 0, large: bool = False
) -> KernelCase:
    """With a `bound` on their length, the segments are a graph's."""
    random, patches = RandomInputs(target.dtype, target.device if large else "cpu"), sum(lengths)
    qkv = random.normal(patches + (8 if bound else 0), 3, target.shapes.vision_heads, target.shapes.vision_head_dim)
    qkv[:, 0] *= QUERY_SCALE
    qkv[patches:] = torch.nan
    starts = torch.tensor([0, *accumulate(lengths)], device=random.device)
    segments = Segments(starts, (bound,) * len(lengths), padded=True) if bound else Segments(starts, lengths)
    return KernelCase(name, partial(_call_vision, patches), (qkv, segments))


def _call_paged(
    heads: int, tokens: int, timed: bool, kernel: Any, out: Tensor, qkv: Tensor, caches: Pages, batch: PagedBatch
) -> NamedTensors:
    """`out` starts random, so a prefill that touches a decode's row fails. q is strided, as in the model."""
    results = {"the output": out[:tokens].unflatten(1, (heads, -1))}
    if isinstance(caches, Int8Pages):
        kernel(out, qkv[:, :heads], *map(Int8Pages, caches.codes, caches.scales), batch)
        return results
    kernel(out, qkv[:, :heads], caches[0], caches[1], batch)
    return results if timed else results | {"the KV cache": caches.nan_to_num()}


def _call_vision(patches: int, kernel: Any, qkv: Tensor, segments: Segments) -> NamedTensors:
    return {"the output": kernel(qkv, segments)[:patches].unflatten(1, qkv.shape[2:]), "qkv": qkv[:patches]}
