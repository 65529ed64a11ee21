"""What differs between the families in transformers: the processor's outputs, and the way to each stage's results."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vl_engine.models.config import ModelConfig
from vl_engine.protocol.request import Media

Batch = Mapping[str, Tensor]  # the processor's output
ByKind = dict[str, list[Tensor]]  # for "image" and "video", a tensor for each item


class ReferenceFamily(ABC):
    processor_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, model: Any, config: ModelConfig) -> None:
        self._model, self._vision = model, config.vision

    @abstractmethod
    def image_options(self, min_pixels: int, max_pixels: int, do_image_splitting: bool) -> dict[str, Any]:
        """As the image processor names them."""

    @abstractmethod
    def pixels(self, batch: Batch, media: list[Media]) -> ByKind:
        """Normalised, [frames, 3, height, width]."""

    @abstractmethod
    def positions(self, batch: Batch) -> Tensor:
        """[3, tokens]"""

    @abstractmethod
    def embeddings(self, batch: Batch, media: list[Media]) -> ByKind:
        """[tokens, the encoder's outputs x width]"""

    @abstractmethod
    def patch_convolution(self) -> nn.Module: ...

    @abstractmethod
    def vision_model(self) -> nn.Module: ...


class QwenReference(ReferenceFamily):
    _KEYS: ClassVar = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}

    def image_options(self, min_pixels: int, max_pixels: int, do_image_splitting: bool) -> dict[str, Any]:
        return {"size": {"shortest_edge": min_pixels, "longest_edge": max_pixels}}

    def pixels(self, batch: Batch, media: list[Media]) -> ByKind:
        return {
            kind: list(map(self._frames, batch[values].split(batch[grids].prod(-1).tolist()), batch[grids].tolist()))
            for kind, (values, grids) in self._KEYS.items()
            if values in batch
        }

    def positions(self, batch: Batch) -> Tensor:
        return self._model.model.get_rope_index(**batch)[0][:, 0]

    def embeddings(self, batch: Batch, media: list[Media]) -> ByKind:
        embeddings = {}
        for kind, (values, grids) in self._KEYS.items():
            if values in batch:
                features = getattr(self._model, f"get_{kind}_features")(batch[values], batch[grids])
                outputs = features.pooler_output, *features.get("deepstack_features", ())
                embeddings[kind] = [torch.cat(each, dim=1) for each in zip(*outputs, strict=True)]
        return embeddings

    def patch_convolution(self) -> nn.Module:
        return self._model.model.visual.patch_embed.proj

    def vision_model(self) -> nn.Module:
        return self._model.model.visual

    def _frames(self, patches: Tensor, grid: list[int]) -> Tensor:
        """Puts the processor's patches together again."""
        t, h, w = grid
        merge, pair, side = self._vision.merge_size, self._vision.temporal_patch_size, self._vision.patch_size
        blocks = patches.view(t, h // merge, w // merge, merge, merge, 3, pair, side, side)
        return blocks.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(t * pair, 3, h * side, w * side)


class Idefics3Reference(ReferenceFamily):
    # The default processor's filter depends on the version of torchvision.
    processor_options: ClassVar = {"backend": "pil"}

    def image_options(self, min_pixels: int, max_pixels: int, do_image_splitting: bool) -> dict[str, Any]:
        size = {"longest_edge": math.isqrt(max_pixels)}
        return {"size": size, "do_resize": min_pixels > 1, "do_image_splitting": do_image_splitting}

    def pixels(self, batch: Batch, media: list[Media]) -> ByKind:
        return {"image": _split(batch["pixel_values"][0], [item.grid.t for item in media])} if media else {}

    def positions(self, batch: Batch) -> Tensor:
        return torch.arange(batch["input_ids"].shape[1]).expand(3, -1)

    def embeddings(self, batch: Batch, media: list[Media]) -> ByKind:
        if not media:
            return {}
        features = self._model.get_image_features(batch["pixel_values"], batch["pixel_attention_mask"]).pooler_output
        rows = torch.cat([each.flatten(0, -2) for each in features])
        return {"image": _split(rows, [item.grid.tokens for item in media])}

    def patch_convolution(self) -> nn.Module:
        return self._model.model.vision_model.embeddings.patch_embedding

    def vision_model(self) -> nn.Module:
        return self._model.model.vision_model


def _split(rows: Tensor, counts: list[int]) -> list[Tensor]:
    """The last part takes all that is left, since transformers may have cut other tiles."""
    return list(rows.tensor_split(list(itertools.accumulate(counts[:-1]))))


def reference_family(config: ModelConfig) -> type[ReferenceFamily]:
    return Idefics3Reference if config.family == "idefics3" else QwenReference
