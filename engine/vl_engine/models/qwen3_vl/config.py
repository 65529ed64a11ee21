"""Reads the configs of the Qwen3-VL models, dense or with experts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from vl_engine.errors import StartupError
from vl_engine.layers.experts.config import parse_experts
from vl_engine.models.config import ClipLimits, ModelConfig, PixelConfig, VisionConfig, channel_values, require
from vl_engine.models.qwen.config import MERGE_SIZE, TEMPORAL_PATCH_SIZE, pixel_bounds, require_patches, text_config
from vl_engine.models.qwen3_vl.video import resize_frames
from vl_engine.models.rope import parse_yarn

_PATCH_SIZE = 16
_TOKEN_SIDE = _PATCH_SIZE * MERGE_SIZE
_TIMESTAMP_TOKENS = 11  # of "<1234.5 seconds>", and the two markers after it


@dataclass(frozen=True, kw_only=True)
class Qwen3VisionConfig(VisionConfig):
    table_side: int  # of the square table of learned position embeddings
    deepstack_blocks: tuple[int, ...]  # those whose outputs the decoder's first layers get


@dataclass(frozen=True, kw_only=True)
class Qwen3VLConfig(ModelConfig):
    vision: Qwen3VisionConfig
    video_token_id: int
    vision_start_token_id: int
    vision_end_token_id: int

    @property
    def mrope_axes(self) -> list[int]:
        """Interleaved: time, row and column take turns, and time takes the frequencies that are left."""
        return [i % 3 if i < 3 * self.mrope_section[i % 3] else 0 for i in range(self.head_dim // 2)]


def parse_config(raw: Mapping[str, Any]) -> Qwen3VLConfig:
    """Absent keys take transformers' defaults."""
    text, vision = text_config(raw), raw.get("vision_config") or {}
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    require("hidden_act", text.get("hidden_act", "silu"), "silu")
    require("attention_bias", text.get("attention_bias", False), False)
    width, heads = text.get("hidden_size", 4096), text.get("num_attention_heads", 32)
    require("the vision out_hidden_size", vision.get("out_hidden_size", width), width)
    head_dim, theta = text.get("head_dim", 128), rope.get("rope_theta") or text.get("rope_theta", 5e5)
    positions = text.get("max_position_embeddings", 128000)
    yarn = parse_yarn(rope, theta, head_dim, positions)
    return Qwen3VLConfig(
        family="qwen3_vl",
        vision=parse_vision(vision),
        layers=text.get("num_hidden_layers", 32),
        width=width,
        heads=heads,
        kv_heads=text.get("num_key_value_heads", heads),
        head_dim=head_dim,
        mlp_width=text.get("intermediate_size", 22016),
        experts=parse_experts(text),
        qkv_bias=False,
        qk_norm=True,
        vocab_size=text.get("vocab_size", 151936),
        max_positions=max(positions, yarn.positions) if yarn else positions,
        norm_eps=text.get("rms_norm_eps", 1e-6),
        rope_theta=theta,
        yarn=yarn,
        mrope_section=tuple(rope.get("mrope_section", (24, 20, 20))),
        # Only the top level counts where it has the key: some files' text_config holds a wrong default.
        tied_embeddings=raw.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
        dtype=text.get("dtype") or text.get("torch_dtype", "bfloat16"),
        image_token_id=raw.get("image_token_id", 151655),
        video_token_id=raw.get("video_token_id", 151656),
        vision_start_token_id=raw.get("vision_start_token_id", 151652),
        vision_end_token_id=raw.get("vision_end_token_id", 151653),
    )


def parse_pixel_config(image: Mapping[str, Any], video: Mapping[str, Any]) -> PixelConfig:
    """Absent keys take the published models' values."""
    least, most = pixel_bounds(image, 64 * _TOKEN_SIDE**2, 16384 * _TOKEN_SIDE**2)
    clip_least, clip_most = pixel_bounds(video, 4 * _TOKEN_SIDE**2, 24576 * _TOKEN_SIDE**2)
    frame_cap = (video.get("max_video_tokens") or 768) * _TOKEN_SIDE**2 if video.get("cap_pixels_per_frame") else None
    rule = partial(resize_frames, token_side=_TOKEN_SIDE, frame_cap=frame_cap)
    timestamp = _TIMESTAMP_TOKENS * _TOKEN_SIDE**2
    return PixelConfig(
        min_pixels=least,
        max_pixels=most,
        max_frame_pixels=frame_cap or most,
        mean=channel_values(image, "image_mean", (0.5, 0.5, 0.5)),
        std=channel_values(image, "image_std", (0.5, 0.5, 0.5)),
        clip=ClipLimits(min_pixels=clip_least, max_pixels=clip_most, resize_rule=rule, timestamp_pixels=timestamp),
        samples_both_ends=True,
    )


def parse_vision(raw: Mapping[str, Any]) -> Qwen3VisionConfig:
    require_patches(raw, _PATCH_SIZE)
    require("the vision hidden_act", raw.get("hidden_act", "gelu_pytorch_tanh"), "gelu_pytorch_tanh")
    depth, table = raw.get("depth", 27), raw.get("num_position_embeddings", 2304)
    require("num_position_embeddings", table, math.isqrt(table) ** 2)
    deepstack = tuple(raw.get("deepstack_visual_indexes", (8, 16, 24)))
    if deepstack != tuple(index for index in range(depth) if index in deepstack):
        raise StartupError(
            f"In config.json, deepstack_visual_indexes is {list(deepstack)}; vl-serve needs rising numbers below the "
            f"vision encoder's depth of {depth}."
        )
    return Qwen3VisionConfig(
        patch_size=_PATCH_SIZE,
        merge_size=MERGE_SIZE,
        temporal_patch_size=TEMPORAL_PATCH_SIZE,
        depth=depth,
        width=raw.get("hidden_size", 1152),
        heads=raw.get("num_heads", 16),
        mlp_width=raw.get("intermediate_size", 4304),
        gated=False,
        window=0,
        full_attention_blocks=frozenset(range(depth)),
        outputs=1 + len(deepstack),
        table_side=math.isqrt(table),
        deepstack_blocks=deepstack,
    )
