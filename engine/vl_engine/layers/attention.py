"""The decoder's causal attention, over the paged KV cache."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.layers.kv_cache import KVSpec
from vl_engine.layers.module import LoadContext, Module
from vl_engine.layers.norm import HeadNorms
from vl_engine.layers.rotary import CosSin
from vl_kernels import Int8Pages

_PROBES = 64


def probes(width: int, max_positions: int) -> tuple[np.ndarray, np.ndarray]:
    """Random hidden states, and M-RoPE positions from all over the context. Their keys are for `key_ranges`."""
    random = np.random.default_rng(0)
    positions = np.append(random.integers(max_positions, size=_PROBES - 2), [0, max_positions])
    return random.standard_normal((_PROBES, width), np.float32), positions[:, None].repeat(3, axis=1)


def key_ranges(keys: Tensor, rope: CosSin) -> Tensor:
    """[tokens, kv_heads, head_dim], before RoPE -> float32 [2, kv_heads, head_dim]: each channel's centre and width.

    Qwen's key biases are up to hundreds of times the rest of a key, and would take all of a head's 8 bits. So the
    cache holds (key - centre) / width. A bias that RoPE hardly turns goes into the centre, and one that it turns far
    into the width. Ordinary channels all get one width, since random states say little about their differences.
    """
    (low, high), (cos, sin) = keys.float().chunk(2, dim=2), (each.unsqueeze(1) for each in rope)
    least, most = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).aminmax(dim=0)
    widths = (most - least).clamp(min=1e-6)
    widths = widths.maximum(widths.median(1, keepdim=True).values) / widths.amax(1, keepdim=True)
    return torch.stack([(least + most) / 2, widths])


class PagedAttention(Module):
    key_ranges: Tensor  # only for an 8-bit cache

    def __init__(self, cache_spec: KVSpec, is_last: bool, norms: HeadNorms | None = None) -> None:
        self.cache_spec, self.is_last, self.norms = cache_spec, is_last, norms

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._kernels, self._norm = context.kernels, self.norms.weights if self.norms else None

    def fit_key_ranges(self, keys: Tensor, rope: CosSin) -> None:
        """From the projected keys of the `probes`, [tokens, kv_heads, head_dim]."""
        if self._norm:
            keys = F.rms_norm(keys.float(), keys.shape[-1:], self._norm.gains[1].float(), self._norm.eps)
        self.key_ranges = key_ranges(keys, rope)

    def __call__(self, qkv: Tensor, rope: CosSin, batch: ForwardBatch) -> Tensor:
        """Normalises and rotates the queries and keys, caches the keys and values, and attends.

        The last layer returns only the rows of `batch.logits_indices`: from there on, the others influence nothing.
        """
        keys, values = batch.kv_cache[self]
        if isinstance(keys, Int8Pages) and isinstance(values, Int8Pages):
            queries = self._kernels.rope_and_quantize(
                qkv, *rope, batch.kv_slots, keys, values, self.key_ranges, self._norm
            )
        else:
            assert isinstance(keys, Tensor) and isinstance(values, Tensor)
            queries = self._kernels.rope_and_cache(qkv, *rope, batch.kv_slots, keys, values, self._norm)
        if self.is_last and batch.logits_attention:
            queries = batch.select_logits_rows(queries)
            return self._kernels.paged_attention(queries, keys, values, batch.logits_attention)
        return self._kernels.paged_attention(queries, keys, values, batch.attention)
