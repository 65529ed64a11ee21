"""The registry's entries for Qwen2-VL and Qwen2.5-VL."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vl_engine.models.config import PixelConfig
from vl_engine.models.family import TextCodec
from vl_engine.models.placeholders import place_spans
from vl_engine.models.qwen.family import QwenFamily
from vl_engine.models.qwen.positions import grid_positions, prompt_positions
from vl_engine.models.qwen2_vl.config import Qwen2VLConfig, parse_config, parse_pixel_config
from vl_engine.protocol.request import Media, Prompt, Span

if TYPE_CHECKING:
    from vl_engine.layers.module import LayerContext
    from vl_engine.models.interfaces import Decoder, VisionEncoder


class Qwen2VL(QwenFamily):
    title = "Qwen2-VL"
    config: Qwen2VLConfig

    @classmethod
    def parse_config(cls, raw: Mapping[str, Any]) -> Qwen2VLConfig:
        return parse_config(raw, "qwen2_vl")

    def parse_pixel_config(self, image: Mapping[str, Any], video: Mapping[str, Any]) -> PixelConfig:
        return parse_pixel_config(image)

    def expand_placeholders(
        self, token_ids: list[int], media: Sequence[Media], tokenizer: TextCodec
    ) -> tuple[list[int], tuple[Span, ...]]:
        """Each item is one span."""
        return place_spans(token_ids, self.placeholders, [Span(0, item) for item in media])

    def positions(self, prompt: Prompt) -> tuple[np.ndarray, int]:
        return prompt_positions(prompt, self._span_positions)

    def build_vision_encoder(self, context: "LayerContext") -> "VisionEncoder":
        from vl_engine.models.qwen2_vl.vision import Qwen2VisionEncoder

        return Qwen2VisionEncoder(context, self.config)

    def build_decoder(self, context: "LayerContext") -> "Decoder":
        from vl_engine.models.decoder import DenseDecoder

        return DenseDecoder(context, self.config)

    def _span_positions(self, span: Span) -> np.ndarray:
        block, rate = grid_positions(span), self.config.tokens_per_second
        if span.media.kind == "video" and rate is not None:
            # In float32 and in this order, as transformers does it: the truncation is sensitive to both.
            block[:, 0] = block[:, 0].astype(np.float32) * (np.float32(span.media.seconds_per_grid) * rate)
        return block


class Qwen25VL(Qwen2VL):
    title = "Qwen2.5-VL"

    @classmethod
    def parse_config(cls, raw: Mapping[str, Any]) -> Qwen2VLConfig:
        return parse_config(raw, "qwen2_5_vl")

    def box_extent(self, media: Media) -> tuple[int, int]:
        return self.resized_size(media)
