"""The registry's entry for Idefics3."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vl_engine.errors import RequestError
from vl_engine.models.config import ModelConfig, PixelConfig, ResizeRule
from vl_engine.models.family import ModelFamily, TextCodec
from vl_engine.models.idefics3.config import parse_config, parse_pixel_config
from vl_engine.models.idefics3.tiles import resize_to_tiles, tile_spans, tile_text
from vl_engine.models.placeholders import place_spans
from vl_engine.protocol.request import Media, Prompt, Span

if TYPE_CHECKING:
    from vl_engine.layers.module import LayerContext
    from vl_engine.models.interfaces import Decoder, VisionEncoder

_CONTROL_TOKEN = re.compile(r"<(\|.*\||image|fake_token_around_image|global-img|row_\d+_col_\d+|end_of_utterance)>")
_DOCTAGS_EXTENT = 500


class Idefics3(ModelFamily):
    title = "Idefics3"
    end_of_turn = ("<end_of_utterance>", "<|end_of_text|>")
    leading_markers = 2

    @classmethod
    def parse_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        return parse_config(raw)

    def parse_pixel_config(self, image: Mapping[str, Any], video: Mapping[str, Any]) -> PixelConfig:
        return parse_pixel_config(image, self.config.vision)

    def processor_options(self, kwargs: Mapping[str, Any], cap: int | None = None) -> dict[str, Any]:
        """`longest_edge` is a length here, and a smaller picture is enlarged to it."""
        given = dict(kwargs)
        tile = {"longest_edge": self.config.vision.tile_size}
        if given.pop("max_image_size", tile) != tile:
            raise RequestError(f"This model's max_image_size can only be {json.dumps(tile)}.", "mm_processor_kwargs")
        if not (size := given.pop("size", None)):
            return given
        if size.keys() != {"longest_edge"}:
            raise RequestError(f"For {self.title} models, size has only a longest_edge.", "mm_processor_kwargs")
        area = size["longest_edge"] ** 2
        return dict.fromkeys(("min_pixels", "max_pixels"), min(area, cap or area)) | given

    def text_tokens(self, special: Collection[str]) -> frozenset[str]:
        """The DocTags, in a vocabulary that has them."""
        return frozenset(name for name in special if "<doctag>" in special and not _CONTROL_TOKEN.fullmatch(name))

    def resize_rule(self) -> ResizeRule:
        return partial(resize_to_tiles, tile=self.config.vision.tile_size)

    def expand_placeholders(
        self, token_ids: list[int], media: Sequence[Media], tokenizer: TextCodec
    ) -> tuple[list[int], tuple[Span, ...]]:
        """Each tile is a span. A processor's output has the text between them already."""
        placeholder = self.config.image_token_id
        if token_ids.count(placeholder) == len(media):
            texts = (tokenizer.encode(tile_text(image)) for image in media)
            token_ids = [each for token in token_ids for each in (next(texts) if token == placeholder else (token,))]
        return place_spans(token_ids, self.placeholders, [span for image in media for span in tile_spans(image)])

    def positions(self, prompt: Prompt) -> tuple[np.ndarray, int]:
        """An image's tokens are counted as text is."""
        return np.arange(len(prompt.token_ids))[:, None].repeat(3, axis=1), 0

    def box_extent(self, media: Media) -> tuple[int, int]:
        return _DOCTAGS_EXTENT, _DOCTAGS_EXTENT

    def tensor_name(self, stored: str) -> str | None:
        return None if stored.endswith("rotary_emb.inv_freq") else stored.replace("model.text_model.", "model.")

    def transformers_name(self, name: str) -> str:
        return re.sub(r"^model\.(?=layers|embed_tokens|norm)", "model.text_model.", name)

    def build_vision_encoder(self, context: "LayerContext") -> "VisionEncoder":
        from vl_engine.models.idefics3.vision import SiglipEncoder

        return SiglipEncoder(context, self.config)

    def build_decoder(self, context: "LayerContext") -> "Decoder":
        from vl_engine.models.decoder import DenseDecoder

        return DenseDecoder(context, self.config)
