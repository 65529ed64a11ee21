"""The order in which the vision encoder takes a frame's patches, and their rotary angles."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vl_engine.layers.device import HostDeviceCopier
from vl_engine.models.config import VisionConfig
from vl_engine.models.qwen.config import MERGE_SIZE, PATCHES_PER_TOKEN

CACHE_BYTES = 64 * 2**20
_ROPE_THETA = 1e4


@dataclass(frozen=True)
class FrameLayout:
    order: Tensor  # [tokens], the reading-order index of each token, window by window
    reading_order: np.ndarray  # [tokens], undoes `order`
    cos: Tensor  # [patches, head_dim / 2], in window order
    sin: Tensor
    windows: tuple[int, ...]  # patches in each window; equal lengths are adjacent

    @property
    def nbytes(self) -> int:
        return self.order.untyped_storage().nbytes() + 2 * self.cos.nbytes


class FrameLayoutCache:
    """Layouts by grid; the least recently used go first."""

    def __init__(self, config: VisionConfig, copier: HostDeviceCopier) -> None:
        self._config, self._copier = config, copier
        self._cache: OrderedDict[tuple[int, int], FrameLayout] = OrderedDict()
        self._bytes = 0

    def get(self, rows: int, columns: int) -> FrameLayout:
        """The layout of a frame of `rows` by `columns` tokens."""
        if (rows, columns) not in self._cache:
            self._cache[rows, columns] = self._build(rows, columns)
            self._bytes += self._cache[rows, columns].nbytes
        self._cache.move_to_end((rows, columns))
        layout = self._cache[rows, columns]
        while self._bytes > CACHE_BYTES:
            self._bytes -= self._cache.popitem(last=False)[1].nbytes
        return layout

    def _build(self, rows: int, columns: int) -> FrameLayout:
        side, half_dim = self._config.window or max(rows, columns), self._config.head_dim // 2
        row, column = np.divmod(np.arange(rows * columns), columns)
        window = row // side * -(-columns // side) + column // side
        sizes = np.bincount(window)
        order = np.lexsort((window, -sizes[window]))
        within = np.indices((MERGE_SIZE, MERGE_SIZE)).reshape(2, -1).T
        places = np.stack([row, column], axis=1)[order, None] * MERGE_SIZE + within  # [tokens, 4, 2], in patches
        frequencies = 1 / _ROPE_THETA ** (np.arange(0, half_dim, 2, dtype=np.float32) / half_dim)
        forward, where, rates = self._copier.upload(order, places, frequencies)
        angles = (where[..., None] * rates).view(-1, half_dim)
        windows = tuple((np.sort(sizes)[::-1] * PATCHES_PER_TOKEN).tolist())
        return FrameLayout(forward, np.argsort(order), angles.cos(), angles.sin(), windows)
