"""What the engine needs to know about a model family. It imports no torch, because the ingress uses it too."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import numpy as np

from vl_engine.errors import RequestError
from vl_engine.models.config import ModelConfig, PixelConfig, ResizeRule
from vl_engine.protocol.request import Media, Prompt, Span

if TYPE_CHECKING:
    from vl_engine.layers.module import LayerContext
    from vl_engine.models.interfaces import Decoder, VisionEncoder


class TextCodec(Protocol):
    """The part of the tokenizer that a family needs in order to write text into a prompt."""

    special_ids: dict[str, int]

    def encode(self, text: str) -> list[int]: ...

    def encode_plain(self, text: str) -> list[int]: ...

    def token_bytes(self, token_id: int) -> bytes: ...


class ModelFamily(ABC):
    """One instance belongs to one model's config."""

    title: ClassVar[str]  # as users know the family
    end_of_turn: ClassVar[tuple[str, ...]]  # the tokens that end an answer, whatever the generation config lists
    media_markers: ClassVar[tuple[str, ...]] = ()  # the tokens before and after a placeholder in a raw prompt, if any
    word_pattern: ClassVar[str | None] = None  # how text is cut into words, whatever tokenizer.json says
    leading_markers: ClassVar[int] = 1  # the tokens that belong to an item and stand before its first placeholder
    tool_format: ClassVar[Literal["hermes"] | None] = None  # None: the models were not trained to call tools

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.placeholders = {config.image_token_id: "image"}
        if config.video_token_id is not None:
            self.placeholders[config.video_token_id] = "video"

    @classmethod
    @abstractmethod
    def parse_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        """Reads config.json. Raises StartupError for an option that is not implemented."""

    @abstractmethod
    def parse_pixel_config(self, image: Mapping[str, Any], video: Mapping[str, Any]) -> PixelConfig:
        """Reads the configs of the image processor and of the video processor."""

    @abstractmethod
    def processor_options(self, kwargs: Mapping[str, Any], cap: int | None = None) -> dict[str, Any]:
        """Parsed `mm_processor_kwargs`, with `size` given as min_pixels and max_pixels.

        `cap` is the server's max_pixels. Raises RequestError for an option that the family's processor lacks.
        """

    @abstractmethod
    def text_tokens(self, special: Collection[str]) -> frozenset[str]:
        """The special tokens that belong to the text: answers keep them, and users may type them."""

    @abstractmethod
    def resize_rule(self) -> ResizeRule:
        """How an image or a frame is sized."""

    @abstractmethod
    def expand_placeholders(
        self, token_ids: list[int], media: Sequence[Media], tokenizer: TextCodec
    ) -> tuple[list[int], tuple[Span, ...]]:
        """Gives each image and video its tokens in a prompt, with any text that goes between them."""

    @abstractmethod
    def positions(self, prompt: Prompt) -> tuple[np.ndarray, int]:
        """The rotary positions, int64 [tokens, 3], and the offset from a later token's index to its position."""

    @abstractmethod
    def box_extent(self, media: Media) -> tuple[int, int]:
        """The x and y that the model writes for an image's bottom right corner."""

    @abstractmethod
    def tensor_name(self, stored: str) -> str | None:
        """The name that the layers use for a checkpoint's tensor, or None for one that is derived and not loaded."""

    @abstractmethod
    def transformers_name(self, name: str) -> str:
        """Today's name in transformers for one of the layers' names. Any other name stays as it is."""

    @abstractmethod
    def build_vision_encoder(self, context: "LayerContext") -> "VisionEncoder":
        """The layers, with no tensor loaded. Import them here, so that the rest stays free of torch."""

    @abstractmethod
    def build_decoder(self, context: "LayerContext") -> "Decoder":
        """As `build_vision_encoder`."""

    def resized_size(self, media: Media) -> tuple[int, int]:
        """Width and height, in pixels."""
        side = self.config.vision.patch_size
        return media.resize.size if media.resize else (media.grid.w * side, media.grid.h * side)

    @property
    def takes_video(self) -> bool:
        return self.config.video_token_id is not None


def placeholder_mismatch(kind: str, placeholders: int, given: int) -> RequestError:
    return RequestError(
        f"The prompt has {placeholders} {kind} placeholder(s) for {given} {kind}(s). It needs one for each.",
        "prompt",
    )
