"""Tensors in huge pages, which numpy asks Linux for and torch does not.

A step reads all the weights, and does so faster with fewer pages to look up. malloc gives a large result fresh memory
at every call, which the system must map and clear, so the last few that were freed are used again.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

CHUNK_BYTES = 2**25  # a small matrix is less than a huge page, so several share a chunk. It is freed with the last
_LARGE_BYTES = 2**22  # from which numpy asks
_KEPT_BYTES = 2**27  # the largest result whose memory is kept
_ALIGNMENT = 64

_lock = threading.Lock()
_rest = np.empty(0, np.uint8)
_freed: deque[np.ndarray] = deque(maxlen=4)


def for_weights(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    global _rest
    size = math.prod(shape) * dtype.itemsize
    with _lock:
        chunk = _rest if size <= len(_rest) else _aligned(max(size, CHUNK_BYTES))
        if size < CHUNK_BYTES:
            _rest = chunk[size + -size % _ALIGNMENT :]
    return torch.from_numpy(chunk[:size]).view(dtype).view(*shape)


def for_result(like: Tensor, rows: int, width: int) -> Tensor:
    """Of the type of `like`."""
    if (size := like.itemsize * rows * width) < _LARGE_BYTES:
        return like.new_empty(rows, width)
    memory = _reused(size)
    result = memory[:size]
    if size <= _KEPT_BYTES:
        weakref.finalize(result, _freed.append, memory)  # the tensor's storage holds `result`
    return torch.from_numpy(result).view(like.dtype).view(rows, width)


def _reused(size: int) -> np.ndarray:
    with _lock:
        for _ in range(len(_freed)):
            if size <= len(memory := _freed.popleft()) <= 2 * size:
                return memory
            _freed.append(memory)
    return _aligned(size)


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]
