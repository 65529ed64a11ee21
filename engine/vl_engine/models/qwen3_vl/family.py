"""The registry's entry for Qwen3-VL."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vl_engine.models.config import PixelConfig
from vl_engine.models.family import TextCodec
from vl_engine.models.placeholders import place_spans
from vl_engine.models.qwen.family import QwenFamily
from vl_engine.models.qwen.positions import prompt_positions
from vl_engine.models.qwen3_vl.config import Qwen3VLConfig, parse_config, parse_pixel_config
from vl_engine.models.qwen3_vl.video import append_text, pair_spans, timestamps
from vl_engine.protocol.request import Media, Prompt, Span

if TYPE_CHECKING:
    from vl_engine.layers.module import LayerContext
    from vl_engine.models.interfaces import Decoder, VisionEncoder


class Qwen3VL(QwenFamily):
    title = "Qwen3-VL"
    config: Qwen3VLConfig

    @classmethod
    def parse_config(cls, raw: Mapping[str, Any]) -> Qwen3VLConfig:
        return parse_config(raw)

    def parse_pixel_config(self, image: Mapping[str, Any], video: Mapping[str, Any]) -> PixelConfig:
        return parse_pixel_config(image, video)

    def expand_placeholders(
        self, token_ids: list[int], media: Sequence[Media], tokenizer: TextCodec
    ) -> tuple[list[int], tuple[Span, ...]]:
        """An image is one span, and a video one for each frame pair. A processor's output has its timestamps."""
        videos = [item for item in media if item.kind == "video"]
        if videos and token_ids.count(self.config.video_token_id) == len(videos):
            token_ids = self._with_timestamps(token_ids, videos, tokenizer)
        spans = [span for item in media for span in (pair_spans(item) if item.kind == "video" else [Span(0, item)])]
        return place_spans(token_ids, self.placeholders, spans)

    def positions(self, prompt: Prompt) -> tuple[np.ndarray, int]:
        """Each frame pair stands as a still image does: its timestamp tells the time."""
        return prompt_positions(prompt)

    def build_vision_encoder(self, context: "LayerContext") -> "VisionEncoder":
        from vl_engine.models.qwen3_vl.vision import Qwen3VisionEncoder

        return Qwen3VisionEncoder(context, self.config)

    def build_decoder(self, context: "LayerContext") -> "Decoder":
        from vl_engine.models.qwen3_vl.decoder import DeepStackDecoder

        return DeepStackDecoder(context, self.config)

    def _with_timestamps(self, token_ids: list[int], videos: list[Media], tokenizer: TextCodec) -> list[int]:
        """Replaces each video's placeholder, and any markers around it, by a timestamp and such a run for each pair."""
        config, done = self.config, 0
        marked = [config.vision_start_token_id, config.video_token_id, config.vision_end_token_id]
        written: list[int] = []
        for video in videos:
            at = token_ids.index(config.video_token_id, done)
            markers = int(token_ids[max(at - 1, 0) : at + 2] == marked)
            written += token_ids[done : at - markers]
            for timestamp in timestamps(video):
                append_text(written, timestamp, tokenizer)
                written += marked
            done = at + 1 + markers
        return written + token_ids[done:]
