"""Reads the configs of Qwen2-VL and Qwen2.5-VL, in any of their layouts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vl_engine.models.config import ModelConfig, PixelConfig, VisionConfig, channel_values, require
from vl_engine.models.qwen.config import MERGE_SIZE, TEMPORAL_PATCH_SIZE, pixel_bounds, require_patches, text_config
from vl_engine.models.rope import parse_yarn

_PATCH_SIZE = 14
_TOKEN_SIDE = _PATCH_SIZE * MERGE_SIZE
_FRAME_TOKENS = 768  # the most that Qwen's own tools give a video frame


@dataclass(frozen=True, kw_only=True)
class Qwen2VLConfig(ModelConfig):
    tokens_per_second: float | None  # None: a video's time position is the index of its frame pair


def parse_config(raw: Mapping[str, Any], family: str) -> Qwen2VLConfig:
    """Absent keys take transformers' defaults, which the published configs lean on."""
    text = text_config(raw)
    vision, is_2_5 = raw.get("vision_config") or {}, family == "qwen2_5_vl"
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    require("use_sliding_window", text.get("use_sliding_window", False), False)
    require("hidden_act", text.get("hidden_act", "silu"), "silu")
    width, heads = text.get("hidden_size", 8192), text.get("num_attention_heads", 64)
    theta = rope.get("rope_theta") or text.get("rope_theta", 1e6)
    positions = text.get("max_position_embeddings", 32768)
    yarn = parse_yarn(rope, theta, width // heads, positions)
    config = Qwen2VLConfig(
        family=family,
        vision=_parse_vision(vision, gated=is_2_5),
        tokens_per_second=vision.get("tokens_per_second", 4) if is_2_5 else None,
        layers=text.get("num_hidden_layers", 80),
        width=width,
        heads=heads,
        kv_heads=text.get("num_key_value_heads", min(heads, 8)),
        head_dim=width // heads,
        mlp_width=text.get("intermediate_size", 29568),
        vocab_size=text.get("vocab_size", 152064),
        max_positions=max(positions, yarn.positions) if yarn else positions,
        norm_eps=text.get("rms_norm_eps", 1e-5),
        rope_theta=theta,
        yarn=yarn,
        mrope_section=tuple(rope.get("mrope_section", (16, 24, 24))),
        tied_embeddings=text.get("tie_word_embeddings", False),
        dtype=text.get("dtype") or text.get("torch_dtype", "bfloat16"),
        image_token_id=raw.get("image_token_id") or text.get("image_token_id", 151655),
        video_token_id=raw.get("video_token_id") or text.get("video_token_id", 151656),
    )
    require("the sum of mrope_section", sum(config.mrope_section), config.head_dim // 2)
    return config


def parse_pixel_config(raw: Mapping[str, Any]) -> PixelConfig:
    least, most = pixel_bounds(raw, 4 * _TOKEN_SIDE**2, 1280 * _TOKEN_SIDE**2)
    return PixelConfig(
        min_pixels=least,
        max_pixels=most,
        max_frame_pixels=_FRAME_TOKENS * _TOKEN_SIDE**2,
        mean=channel_values(raw, "image_mean", (0.48145466, 0.4578275, 0.40821073)),
        std=channel_values(raw, "image_std", (0.26862954, 0.26130258, 0.27577711)),
    )


def _parse_vision(raw: Mapping[str, Any], gated: bool) -> VisionConfig:
    require_patches(raw, _PATCH_SIZE)
    activation = "silu" if gated else "quick_gelu"
    require("the vision hidden_act", raw.get("hidden_act", activation), activation)
    depth = raw.get("depth", 32)
    width = raw.get("hidden_size", 3584) if gated else raw.get("embed_dim", 1280)
    return VisionConfig(
        patch_size=_PATCH_SIZE,
        merge_size=MERGE_SIZE,
        temporal_patch_size=TEMPORAL_PATCH_SIZE,
        depth=depth,
        width=width,
        heads=raw.get("num_heads", 16),
        mlp_width=raw.get("intermediate_size", 3420) if gated else int(width * raw.get("mlp_ratio", 4)),
        gated=gated,
        window=raw.get("window_size", 112) // _TOKEN_SIDE,
        full_attention_blocks=frozenset(raw.get("fullatt_block_indexes", (7, 15, 23, 31)) if gated else range(depth)),
    )
