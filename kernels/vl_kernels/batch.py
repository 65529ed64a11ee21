"""The layout of the KV cache, and of the ragged batches that the attention kernels read."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

INT8_MAX = 127
SMALLEST_PEAK = 1e-20  # so that a head of zeros has a scale


def kv_cache_shape(pages: int, page_size: int, kv_heads: int, head_dim: int) -> tuple[int, int, int, int]:
    """The shape of one layer's keys, and of its values. Slots that were never written may hold anything, even NaN.

    Heads come first, so that attention, which reads one head at a time, reads whole pages in a row.
    """
    return kv_heads, pages, page_size, head_dim


@dataclass(frozen=True)
class Int8Pages:
    """One layer's keys, or its values, in 8 bits. Each token's head has a scale, which its largest value sets."""

    codes: Tensor  # int8 [kv_heads, pages, page_size, head_dim]
    scales: Tensor  # float32 [kv_heads, pages, page_size]

    @classmethod
    def of(cls, heads: Tensor) -> "Int8Pages":
        """Rounds [..., head_dim]."""
        scales = heads.float().abs().amax(-1).clamp_(min=SMALLEST_PEAK) / INT8_MAX
        return cls((heads / scales[..., None]).round_().to(torch.int8), scales)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape


Pages = Tensor | Int8Pages


@dataclass
class PagedBatch:
    """The attention metadata of one step: its decodes, and then its prefill chunks. Every layer gets the same one.

    Decode i is token i. Chunk j is sequence `num_decodes + j`, and `query_starts[num_decodes:]` bounds the chunks'
    tokens; the entries before those are not read.

    A CUDA graph replays a batch whose tensors are overwritten, so it may be padded in three ways:

    - A decode may have length 0, and then its output is 0. The first chunk may start below `num_decodes`, and then its
      tokens take the rows of such decodes.
    - A chunk may have no tokens. One whose sequence has length 0 is skipped, and its rows are left as they are.
    - Tokens may follow the last chunk. Their queries are not read, and their output is undefined: it may be NaN.

    There are always at least `num_decodes` tokens. A capturable kernel's launch depends only on shapes, on
    `num_decodes`, on whether `max_query_len` is 0, and on whether there is a `sharing` table.
    """

    page_table: Tensor  # int32 [seqs, width]; entries past a sequence's pages are ignored
    seq_lens: Tensor  # int64 [seqs], with this step's tokens
    query_starts: Tensor  # int64 [seqs + 1]
    num_decodes: int
    max_query_len: int  # 0 if there are no chunks; kernels read nothing else from it
    # Each chunk's (query length, sequence length) on the host. Given in an eager step, which has no padding.
    chunks: tuple[tuple[int, int], ...] | None = None
    # int64 [decodes, FIELDS]: the decodes that attend to the same keys, as in sharing.py. It only saves reads.
    sharing: Tensor | None = None
    # Indices that a kernel works out in the first layer and reuses in the others, under a key of its own.
    plans: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)


@dataclass
class Segments:
    """Runs of patches that attend within themselves: the windows, or the whole images, of one encoder batch.

    In a CUDA graph they are `padded`: only `starts` is true, and `lengths` gives no more than the number of segments
    and an upper bound on the longest. Segments may then be empty. Patches may follow the last segment; they are not
    read, and their output is undefined: it may be NaN.
    """

    starts: Tensor  # int64 [n + 1], on the device
    lengths: tuple[int, ...]  # the same runs, on the host
    padded: bool = False
    # As in PagedBatch.
    plans: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def longest(self) -> int:
        return max(self.lengths, default=0)


@dataclass(frozen=True)
class QKNorm:
    """An RMSNorm over each head of the queries and of the keys."""

    gains: Tensor  # [2, head_dim]: the queries' and the keys', shared by all heads
    eps: float
