"""The language model that the families share: Llama, or Qwen2 with its QKV bias, or Qwen3 with its QK norm."""

import torch
from torch import Tensor

from vl_engine.layers.attention import PagedAttention, probes
from vl_engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from vl_engine.layers.experts.layer import SparseMLP
from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.layers.kv_cache import KVSpec
from vl_engine.layers.linear import Activations, ColumnParallelLinear, RowParallelLinear
from vl_engine.layers.linear_attention import GatedDeltaNet
from vl_engine.layers.mlp import GatedMLP
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.norm import HeadNorms, ProductNorm, RMSNorm
from vl_engine.layers.rotary import CosSin, MRotaryEmbedding
from vl_engine.models.config import ModelConfig
from vl_engine.models.interfaces import Decoder


class SelfAttention(Module):
    def __init__(self, context: LayerContext, name: str, config: ModelConfig, is_last: bool) -> None:
        head_dim = self._head_dim = config.head_dim
        q_size, q_shard = config.heads * head_dim, context.tp.share(config.heads, head_dim)
        kv = config.kv_heads * head_dim, (context.tp.share(config.kv_heads, head_dim),)
        outputs = {f"{name}.q_proj": (q_size, (q_shard,)), f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv_proj = ColumnParallelLinear(context, config.width, outputs, bias=config.qkv_bias)
        norms = HeadNorms(name, head_dim, config.norm_eps) if config.qk_norm else None
        cache_spec = KVSpec(len(context.tp.share(config.kv_heads)), head_dim, config.int8_kv_cache)
        self.attention = PagedAttention(cache_spec, is_last, norms)
        self.o_proj = RowParallelLinear(context, f"{name}.o_proj", q_size, config.width, q_shard, bias=False)
        self.peak_values = 2 * len(q_shard) + 2 * cache_spec.kv_heads * head_dim  # as an MLP's

    def __call__(self, x: Activations, rope: CosSin, batch: ForwardBatch) -> Tensor:
        x = self.attention(self.qkv_proj(x, batch.adapters), rope, batch)
        return self.o_proj(x, batch.logits_adapters if self.attention.is_last else batch.adapters)

    def fit_key_ranges(self, x: Tensor, rope: CosSin) -> None:
        _, keys, _ = self.qkv_proj(x).split([each.local_outputs for each in self.qkv_proj.projections], dim=1)
        self.attention.fit_key_ranges(keys.unflatten(1, (-1, self._head_dim)), rope)


def build_mlp(context: LayerContext, name: str, config: ModelConfig, index: int) -> GatedMLP | SparseMLP:
    if config.experts and index not in config.experts.dense_layers:
        return SparseMLP(context, name, config.width, config.experts)
    return GatedMLP(context, name, config.width, config.mlp_width, bias=False)


class DecoderLayer(Module):
    def __init__(
        self,
        context: LayerContext,
        name: str,
        index: int,
        config: ModelConfig,
        attention: SelfAttention | GatedDeltaNet,
        is_last: bool,
    ) -> None:
        norm, self._is_last = (config.width, config.norm_eps, config.norms_add_one), is_last
        mlp = build_mlp(context, f"{name}.mlp", config, index)
        qkv = attention.qkv_proj if isinstance(attention, SelfAttention) else None
        gate_up = mlp.gate_up_proj if isinstance(mlp, GatedMLP) else None
        self.input_layernorm = ProductNorm(f"{name}.input_layernorm", *norm, qkv)
        self.self_attn = attention
        self.post_attention_layernorm = ProductNorm(f"{name}.post_attention_layernorm", *norm, gate_up)
        self.mlp = mlp

    def __call__(self, x: Tensor, residual: Tensor | None, rope: CosSin, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        normed, residual = self.input_layernorm.for_product(x, residual, batch.adapters)
        x = self.self_attn(normed, rope, batch)
        if self._is_last and batch.logits_indices is not None:
            residual, adapters, slots = batch.select_logits_rows(residual), batch.logits_adapters, None
        else:
            adapters, slots = batch.adapters, batch.kv_slots
        normed, residual = self.post_attention_layernorm.for_product(x, residual, adapters)
        return self.mlp(normed, adapters, slots), residual


class DenseDecoder(Decoder):
    layers: list[DecoderLayer]

    def __init__(self, context: LayerContext, config: ModelConfig) -> None:
        self._config, self._width = config, config.width
        self.embed_tokens = VocabParallelEmbedding(context, "model.embed_tokens", config.vocab_size, config.width)
        axes, yarn = config.mrope_axes, config.yarn
        scaling = (yarn.multipliers(len(axes)), yarn.attention_factor) if yarn else ()
        self.rotary_emb = MRotaryEmbedding(config.head_dim, config.rope_theta, axes, *scaling)
        self.lm_head = ParallelLMHead(context, "lm_head", self.embed_tokens, config.tied_embeddings)
        self.layers = [self._build_layer(context, index) for index in range(config.layers)]
        self.norm = RMSNorm("model.norm", config.width, config.norm_eps, config.norms_add_one)

    def _build_layer(self, context: LayerContext, index: int) -> DecoderLayer:
        name, is_last = f"model.layers.{index}", index == self._config.layers - 1
        attention = self.build_attention(context, name, index, is_last)
        return DecoderLayer(context, name, index, self._config, attention, is_last)

    def build_attention(
        self, context: LayerContext, layer: str, index: int, is_last: bool
    ) -> SelfAttention | GatedDeltaNet:
        return SelfAttention(context, f"{layer}.self_attn", self._config, is_last)

    def load(self, context: LoadContext) -> None:
        super().load(context)
        if self._config.int8_kv_cache:
            states, positions = context.copier.upload(*probes(self._width, self._config.max_positions))
            states, rope = states.to(context.dtype), self.rotary_emb(positions)
            for layer in self.modules():
                if isinstance(layer, DecoderLayer) and isinstance(layer.self_attn, SelfAttention):
                    layer.self_attn.fit_key_ranges(layer.input_layernorm(states, None)[0], rope)

    def __call__(self, batch: ForwardBatch) -> Tensor:
        x, residual = self.embed_tokens(batch.input_ids), None
        if batch.media:
            x = batch.media.select(0, otherwise=x)
        rope = self.rotary_emb(batch.positions)
        for index, layer in enumerate(self.layers):
            x, residual = layer(x, residual, rope, batch)
            x = self.after_layer(index, x, batch)
        return self.norm(x, residual)[0]

    def after_layer(self, index: int, x: Tensor, batch: ForwardBatch) -> Tensor:
        """What a layer adds to the residual stream, given its MLP's output."""
        return x

    def peak_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        values = max(part.peak_values for layer in self.layers for part in (layer.self_attn, layer.mlp))
        values += 8 * self._width
        return tokens * values * dtype.itemsize + self.workspace_bytes(tokens, dtype)
