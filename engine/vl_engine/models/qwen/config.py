"""The parts of config.json and of the processors' configs that every family writes alike."""

from collections.abc import Mapping
from typing import Any

from vl_engine.models.config import require

MERGE_SIZE = 2  # patches on each side of a token
TEMPORAL_PATCH_SIZE = 2  # frames in a patch
PATCHES_PER_TOKEN = MERGE_SIZE**2


def text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's keys, whether they stand at the top, under `text_config`, or in both. Empty values are left out."""
    return {key: value for layer in (raw, raw.get("text_config") or {}) for key, value in layer.items() if value}


def require_patches(vision: Mapping[str, Any], patch_size: int) -> None:
    require("patch_size", vision.get("patch_size", patch_size), patch_size)
    require("spatial_merge_size", vision.get("spatial_merge_size", MERGE_SIZE), MERGE_SIZE)
    require("temporal_patch_size", vision.get("temporal_patch_size", TEMPORAL_PATCH_SIZE), TEMPORAL_PATCH_SIZE)


def pixel_bounds(processor: Mapping[str, Any], least: int, most: int) -> tuple[int, int]:
    """Despite their names, `shortest_edge` and `longest_edge` are areas."""
    size = processor.get("size") or {}
    return (
        processor.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or least,
        processor.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or most,
    )
