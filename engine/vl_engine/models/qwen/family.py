"""The base class of the Qwen vision families."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from vl_engine.config.media_kwargs import with_size_as_areas
from vl_engine.errors import RequestError
from vl_engine.models.config import ResizeRule
from vl_engine.models.family import ModelFamily
from vl_engine.models.qwen.resize import resize_picture
from vl_engine.protocol.request import Media

_GROUNDING_MARKERS = frozenset(
    f"<|{name}_{side}|>" for name in ("object_ref", "box", "quad") for side in ("start", "end")
)


class QwenFamily(ModelFamily):
    end_of_turn = ("<|im_end|>",)
    media_markers = ("<|vision_start|>", "<|vision_end|>")
    tool_format = "hermes"

    def processor_options(self, kwargs: Mapping[str, Any], cap: int | None = None) -> dict[str, Any]:
        for name in kwargs.keys() & {"do_image_splitting", "max_image_size"}:
            raise RequestError(f"{self.title} has no tiles, and so no {name}.", "mm_processor_kwargs")
        return with_size_as_areas(kwargs)

    def text_tokens(self, special: Collection[str]) -> frozenset[str]:
        return _GROUNDING_MARKERS

    def resize_rule(self) -> ResizeRule:
        return partial(resize_picture, token_side=self.config.vision.token_side)

    def box_extent(self, media: Media) -> tuple[int, int]:
        return 1000, 1000

    def tensor_name(self, stored: str) -> str | None:
        """Undoes the renaming that transformers 4.52 brought."""
        if stored.endswith("rotary_emb.inv_freq"):
            return None
        stored = re.sub(r"^language_model\.(?=layers|embed_tokens|norm)", "model.", stored)  # saved without its head
        return stored.replace("model.language_model.", "model.").replace("model.visual.", "visual.")

    def transformers_name(self, name: str) -> str:
        name = re.sub(r"^model\.(?=layers|embed_tokens|norm)", "model.language_model.", name)
        return re.sub(r"^visual\.", "model.visual.", name)
