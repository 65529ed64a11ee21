"""The language model: Gated DeltaNet layers, gated attention in every fourth, and the MTP head."""

from typing import Any

from vl_engine.layers.linear_attention import GatedDeltaNet
from vl_engine.layers.module import LayerContext
from vl_engine.models.decoder import DenseDecoder
from vl_engine.models.qwen3_5.attention import GatedAttention
from vl_engine.models.qwen3_5.config import Qwen35Config
from vl_engine.models.qwen3_5.mtp import Qwen35MtpHead


class HybridDecoder(DenseDecoder):
    _config: Qwen35Config

    def __init__(self, context: LayerContext, config: Qwen35Config) -> None:
        super().__init__(context, config)
        if config.mtp:
            self.mtp = Qwen35MtpHead(context, config, self.embed_tokens, self.rotary_emb)

    def build_attention(
        self, context: LayerContext, layer: str, index: int, is_last: bool
    ) -> GatedAttention | GatedDeltaNet:
        config = self._config
        if index in config.recurrent_layers:
            return GatedDeltaNet(context, f"{layer}.linear_attn", config.width, config.delta, config.norm_eps, is_last)
        return GatedAttention(context, f"{layer}.self_attn", config, is_last)

    def kernel_sizes(self) -> dict[str, Any]:
        return super().kernel_sizes() | {"float32_gains": True}
