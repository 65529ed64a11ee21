"""The registry's entry for Qwen3.5, 3.6 and 3.8. Their images, videos, positions and boxes are Qwen3-VL's."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vl_engine.models.config import MTP_PREFIX
from vl_engine.models.qwen3_5.config import Qwen35Config, parse_config
from vl_engine.models.qwen3_vl.family import Qwen3VL

if TYPE_CHECKING:
    from vl_engine.layers.module import LayerContext
    from vl_engine.models.interfaces import Decoder


class Qwen35(Qwen3VL):
    title = "Qwen3.5 to 3.8"
    # It keeps combining marks with their letters. The files name Qwen2's tokenizer class, which saves Qwen2's pattern.
    word_pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    config: Qwen35Config

    @classmethod
    def parse_config(cls, raw: Mapping[str, Any]) -> Qwen35Config:
        return parse_config(raw)

    def tensor_name(self, stored: str) -> str | None:
        """The MTP head only makes drafts, so leaving it out changes no answer."""
        return None if stored.startswith(MTP_PREFIX) and not self.config.mtp else super().tensor_name(stored)

    def build_decoder(self, context: "LayerContext") -> "Decoder":
        from vl_engine.models.qwen3_5.decoder import HybridDecoder

        return HybridDecoder(context, self.config)
