"""Reads the configs of an Idefics3 checkpoint. Absent keys take transformers' defaults."""

from collections.abc import Mapping
from typing import Any

from vl_engine.errors import StartupError
from vl_engine.models.config import ModelConfig, PixelConfig, VisionConfig, channel_values, require
from vl_engine.models.rope import parse_yarn

_LANCZOS = 1  # as Pillow numbers its filters


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    text = {key: value for key, value in (raw.get("text_config") or {}).items() if value is not None}
    require("the text model_type", text.get("model_type", "llama"), "llama")
    require("hidden_act", text.get("hidden_act", "silu"), "silu")
    for key in ("attention_bias", "mlp_bias"):
        require(key, text.get(key, False), False)
    width, heads = text.get("hidden_size", 4096), text.get("num_attention_heads", 32)
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    head_dim, theta = text.get("head_dim", width // heads), rope.get("rope_theta") or text.get("rope_theta", 1e4)
    positions = text.get("max_position_embeddings", 2048)
    yarn = parse_yarn(rope, theta, head_dim, positions)
    return ModelConfig(
        family="idefics3",
        vision=_parse_vision(raw.get("vision_config") or {}, raw.get("scale_factor", 2)),
        layers=text.get("num_hidden_layers", 32),
        width=width,
        heads=heads,
        kv_heads=text.get("num_key_value_heads", heads),
        head_dim=head_dim,
        mlp_width=text.get("intermediate_size", 11008),
        qkv_bias=False,
        vocab_size=text.get("vocab_size", 32000),
        max_positions=max(positions, yarn.positions) if yarn else positions,
        norm_eps=text.get("rms_norm_eps", 1e-6),
        rope_theta=theta,
        yarn=yarn,
        mrope_section=(head_dim // 2, 0, 0),  # plain rotary positions: one axis drives every frequency
        tied_embeddings=raw.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
        dtype=raw.get("dtype") or raw.get("torch_dtype") or "bfloat16",
        image_token_id=raw.get("image_token_id", 128257),
        video_token_id=None,
    )


def parse_pixel_config(raw: Mapping[str, Any], vision: VisionConfig) -> PixelConfig:
    """Every picture is resized to the longest edge, a small one too, so both bounds are its square."""
    tile = (raw.get("max_image_size") or {}).get("longest_edge", 364)
    for key, value, needed in (
        ("max_image_size", tile, vision.tile_size),
        ("resample", raw.get("resample", _LANCZOS), _LANCZOS),
    ):
        if value != needed:
            raise StartupError(f"In the image processor's config, {key} is {value!r}; vl-serve needs {needed}.")
    area = (raw.get("size") or {}).get("longest_edge", 4 * 364) ** 2
    return PixelConfig(
        min_pixels=area if raw.get("do_resize", True) else 1,
        max_pixels=area,
        mean=channel_values(raw, "image_mean", (0.5, 0.5, 0.5)),
        std=channel_values(raw, "image_std", (0.5, 0.5, 0.5)),
        do_image_splitting=raw.get("do_image_splitting", True),
    )


def _parse_vision(raw: Mapping[str, Any], merge_size: int) -> VisionConfig:
    require("the vision hidden_act", raw.get("hidden_act", "gelu_pytorch_tanh"), "gelu_pytorch_tanh")
    depth, patch_size, tile_size = (
        raw.get("num_hidden_layers", 12),
        raw.get("patch_size", 32),
        raw.get("image_size", 224),
    )
    require("the remainder of a tile's patches on a side over scale_factor", tile_size // patch_size % merge_size, 0)
    return VisionConfig(
        patch_size=patch_size,
        merge_size=merge_size,
        temporal_patch_size=1,
        tile_size=tile_size,
        rotary=False,
        norm_eps=raw.get("layer_norm_eps", 1e-6),
        depth=depth,
        width=raw.get("hidden_size", 1152),
        heads=raw.get("num_attention_heads", 16),
        mlp_width=raw.get("intermediate_size", 3072),
        gated=False,
        window=0,
        full_attention_blocks=frozenset(range(depth)),
    )
