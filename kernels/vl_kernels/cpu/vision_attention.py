"""The ViT's attention, which jit/vision_attention.py computes."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from vl_kernels.batch import Segments
from vl_kernels.cpu.host import PANEL
from vl_kernels.cpu.huge_pages import for_result
from vl_kernels.cpu.library import address, kernel

BLOCK_QUERIES = 512  # at most, that share each copy of the keys and values
TASKS_PER_THREAD = 8  # for which blocks are made smaller


def vision_attention(qkv: Tensor, segments: Segments) -> Tensor:
    qkv, (patches, _, heads, head_dim) = qkv.contiguous(), qkv.shape
    if "cpu" not in segments.plans:
        segments.plans["cpu"] = _plan(segments, heads)
    (blocks, end), out = segments.plans["cpu"], for_result(qkv, patches, heads * head_dim)
    assert end <= patches
    tensors = out.data_ptr(), address(qkv), blocks.data_ptr()
    kernel("vision_attention:attention")(heads * len(blocks), *tensors, len(blocks), heads, head_dim)
    if end < patches:
        out[end:] = 0
    return out


def _plan(segments: Segments, heads: int) -> tuple[Tensor, int]:
    """The kernel's blocks, and where the last segment ends."""
    starts = segments.starts.tolist() if segments.padded else [0, *accumulate(segments.lengths)]
    share = starts[-1] * heads // (TASKS_PER_THREAD * torch.get_num_threads())
    size = min((share // PANEL + 1) * PANEL, BLOCK_QUERIES)
    blocks = [
        (first, min(first + size, end), start, end)
        for start, end in pairwise(starts)
        for first in range(start, end, size)
    ]
    return torch.tensor(blocks, dtype=torch.int64), starts[-1]
