"""Memory for packed weights. A step reads them all, and does so faster where fewer pages have to be looked up."""

import math
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

CHUNK_BYTES = 2**25  # a small matrix is less than a huge page, so several share a chunk. It is freed with the last
_ALIGNMENT = 64

_lock = threading.Lock()
_rest = np.empty(0, np.uint8)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """numpy asks Linux for huge pages for a large array, and torch does not."""
    global _rest
    size = math.prod(shape) * dtype.itemsize
    with _lock:
        chunk = _rest if size + _ALIGNMENT <= len(_rest) else np.empty(max(size + _ALIGNMENT, CHUNK_BYTES), np.uint8)
        start = -chunk.ctypes.data % _ALIGNMENT
        if size < CHUNK_BYTES:
            _rest = chunk[start + size :]
    return torch.from_numpy(chunk[start : start + size]).view(dtype).view(*shape)
