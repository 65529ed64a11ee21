"""Spreads one large picture's resize over threads, and keeps its bits.

torch and Pillow resize in two passes, the width first, and round to 8 bits between them. The first pass takes each row
by itself and the second each column, so either can run on bands of the picture.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vl_engine.cores import usable_cores
from vl_engine.inputs.media.options import Size

Resample = Callable[[np.ndarray, Size], np.ndarray]  # of uint8 [height, width, channels]; it releases the GIL

_MOST_THREADS = 8
_THREAD_PIXELS = 2**19  # fewer do not pay for starting a thread
_MOST_ASPECT = 32
_spreading = threading.Lock()


def resample_in_bands(resample: Resample, pixels: np.ndarray, size: Size) -> np.ndarray:
    """`resample(pixels, size)`. One picture is spread at a time: several at once already keep the cores busy."""
    threads = _threads_for((pixels.shape[1], pixels.shape[0]), size)
    if threads < 2 or not _spreading.acquire(blocking=False):
        return resample(pixels, size)
    try:
        return _in_bands(resample, pixels, size, threads)
    finally:
        _spreading.release()


def _threads_for(old: Size, new: Size) -> int:
    (width, height), (new_width, new_height) = old, new
    # Pillow takes the height first if it shrinks far more than the width, and in older versions if it is far longer.
    height_first = height - new_height > max(2 * (width - new_width), 0)
    if old == new or height_first or max(*old, *new) > _MOST_ASPECT * min(*old, *new):
        return 1
    return min(usable_cores(), _MOST_THREADS, max(width * height, new_width * new_height) // _THREAD_PIXELS)


def _in_bands(resample: Resample, pixels: np.ndarray, size: Size, threads: int) -> np.ndarray:
    channels, (new_width, new_height) = pixels.shape[2], size
    result = np.empty((new_height, new_width, channels), np.uint8)
    targets = np.array_split(result, threads, axis=1)

    def resize_rows(rows: np.ndarray) -> list[np.ndarray]:
        return np.array_split(resample(rows, (new_width, len(rows))), threads, axis=1)

    def resize_columns(target: np.ndarray, *pieces: np.ndarray) -> None:
        target[:] = resample(np.concatenate(pieces), (target.shape[1], new_height))

    with ThreadPoolExecutor(threads, "resize") as pool:
        pieces_by_row = list(pool.map(resize_rows, np.array_split(pixels, threads)))
        list(pool.map(resize_columns, targets, *pieces_by_row))
    return result
