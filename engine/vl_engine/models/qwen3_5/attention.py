"""Attention whose output passes a gate, and whose heads rotate only in part."""

from torch import Tensor

from vl_engine.layers.attention import PagedAttention
from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.layers.kv_cache import KVSpec
from vl_engine.layers.linear import Activations, ColumnParallelLinear, RowParallelLinear
from vl_engine.layers.module import LayerContext
from vl_engine.layers.norm import HeadNorms
from vl_engine.layers.rotary import CosSin, pair_order
from vl_engine.models.decoder import SelfAttention
from vl_engine.models.qwen3_5.config import Qwen35Config


class GatedAttention(SelfAttention):
    """`q_proj` stores each head's query and then its gate. Here its rows are loaded as all the gates, then the queries.

    Queries and keys are loaded in `pair_order`, so the kernels are those of a model whose heads rotate whole.
    """

    def __init__(self, context: LayerContext, name: str, config: Qwen35Config, is_last: bool) -> None:
        tp, size, order = context.tp, config.head_dim, pair_order(config.head_dim, config.rotary_dim)
        heads, kv_heads = tp.share(config.heads), tp.share(config.kv_heads)

        def rows(heads: range, stride: int, parts: tuple[range, ...]) -> tuple[range, ...]:
            return tuple(range(at * stride + part.start, at * stride + part.stop) for at in heads for part in parts)

        gates, queries = rows(heads, 2 * size, (range(size, 2 * size),)), rows(heads, 2 * size, order)
        outputs = {
            f"{name}.q_proj": (2 * config.heads * size, gates + queries),
            f"{name}.k_proj": (config.kv_heads * size, rows(kv_heads, size, order)),
            f"{name}.v_proj": (config.kv_heads * size, (tp.share(config.kv_heads, size),)),
        }
        self.qkv_proj = ColumnParallelLinear(context, config.width, outputs, bias=False)
        norms = HeadNorms(name, size, config.norm_eps, plus_one=True, order=order)
        self.attention = PagedAttention(KVSpec(len(kv_heads), size, config.int8_kv_cache), is_last, norms)
        inputs, shard = config.heads * size, tp.share(config.heads, size)
        self.o_proj = RowParallelLinear(context, f"{name}.o_proj", inputs, config.width, shard, bias=False)
        self._head_dim, self._gates = size, len(shard)
        self.peak_values = (5 * len(heads) + 4 * len(kv_heads)) * size

    def __call__(self, x: Activations, rope: CosSin, batch: ForwardBatch) -> Tensor:
        projected = self.qkv_proj(x, batch.adapters)
        gates = projected[:, : self._gates]
        x = self.attention(projected[:, self._gates :].contiguous(), rope, batch)
        if self.attention.is_last:
            return self.o_proj(x.mul_(batch.select_logits_rows(gates).sigmoid()), batch.logits_adapters)
        return self.o_proj(x.mul_(gates.sigmoid()), batch.adapters)
