"""The ViT's attention, which jit/vision_attention.py computes."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from vl_kernels.batch import Segments
from vl_kernels.cpu.library import address, kernel

BLOCK_QUERIES = 256  # that share each copy of the keys and values


def vision_attention(qkv: Tensor, segments: Segments) -> Tensor:
    qkv, (patches, _, heads, head_dim) = qkv.contiguous(), qkv.shape
    if "cpu" not in segments.plans:
        segments.plans["cpu"] = _plan(segments)
    (blocks, end), out = segments.plans["cpu"], qkv.new_empty(patches, heads * head_dim)
    assert end <= patches
    tensors = out.data_ptr(), address(qkv), blocks.data_ptr()
    kernel("vision_attention:attention")(heads * len(blocks), *tensors, len(blocks), heads, head_dim)
    if end < patches:
        out[end:] = 0
    return out


def _plan(segments: Segments) -> tuple[Tensor, int]:
    """The kernel's blocks, and where the last segment ends."""
    starts = segments.starts.tolist() if segments.padded else [0, *accumulate(segments.lengths)]
    blocks = [
        (first, min(first + BLOCK_QUERIES, end), start, end)
        for start, end in pairwise(starts)
        for first in range(start, end, BLOCK_QUERIES)
    ]
    return torch.tensor(blocks, dtype=torch.int64), starts[-1]
