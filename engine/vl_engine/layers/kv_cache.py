"""The paged KV cache of one rank. The scheduler's cache manager decides what each page holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import torch

from vl_engine.layers.module import Module
from vl_engine.protocol.prefix import PAGE_SIZE
from vl_kernels import Int8Pages, kv_cache_shape
from vl_kernels.batch import Pages


@dataclass(frozen=True)
class KVSpec:
    """The `cache_spec` of a layer that keeps a key and a value for each token."""

    kv_heads: int  # on this rank
    head_dim: int
    int8: bool = False

    def token_bytes(self, dtype: torch.dtype) -> int:
        head = self.head_dim + torch.float32.itemsize if self.int8 else self.head_dim * dtype.itemsize
        return 2 * self.kv_heads * head


class KVCache:
    """A slot that was not written may hold anything."""

    def __init__(self, specs: Mapping[Module, KVSpec], pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.pages = pages

        def allocate(spec: KVSpec) -> Pages:
            shape = kv_cache_shape(pages, PAGE_SIZE, spec.kv_heads, spec.head_dim)
            values = torch.empty(shape, dtype=torch.int8 if spec.int8 else dtype, device=device)
            return Int8Pages(values, values.new_empty(shape[:-1], dtype=torch.float32)) if spec.int8 else values

        self._layers = {layer: (allocate(spec), allocate(spec)) for layer, spec in specs.items()}

    def __getitem__(self, layer: Module) -> tuple[Pages, Pages]:
        """The keys and the values."""
        return self._layers[layer]

    def clear_page(self, page: int) -> None:
        for pages in chain.from_iterable(self._layers.values()):
            for tensor in (pages.codes, pages.scales) if isinstance(pages, Int8Pages) else (pages,):
                tensor[:, page].zero_()
