"""Reads the configs of Qwen3.5 and its successors, dense or with experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vl_engine.errors import StartupError
from vl_engine.layers.experts.config import parse_experts
from vl_engine.models.config import require
from vl_engine.models.qwen.config import text_config
from vl_engine.models.qwen3_vl.config import Qwen3VLConfig, parse_vision
from vl_engine.models.rope import parse_yarn
from vl_kernels.delta_shapes import WINDOW, DeltaShapes

_FULL, _LINEAR = "full_attention", "linear_attention"


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(Qwen3VLConfig):
    delta: DeltaShapes  # of the recurrent layers
    rotary_dim: int  # of a head's dimensions, only the first so many rotate

    @property
    def mrope_axes(self) -> list[int]:
        return super().mrope_axes[: self.rotary_dim // 2]

    def splits_over(self, ranks: int) -> bool:
        return super().splits_over(ranks) and self.delta.key_heads % ranks == 0


def parse_config(raw: Mapping[str, Any]) -> Qwen35Config:
    """Absent keys take the 9B's values."""
    text, vision = text_config(raw), raw.get("vision_config") or {}
    rope = dict(text.get("rope_scaling") or text.get("rope_parameters") or {})
    require("hidden_act", text.get("hidden_act", "silu"), "silu")
    require("attention_bias", text.get("attention_bias", False), False)
    require("attn_output_gate", (raw.get("text_config") or raw).get("attn_output_gate", True), True)
    require("output_gate_type", text.get("output_gate_type", "swish"), "swish", "silu")
    width, layers = text.get("hidden_size", 4096), text.get("num_hidden_layers", 32)
    require("the vision out_hidden_size", vision.get("out_hidden_size", width), width)
    head_dim, experts = text.get("head_dim", 256), parse_experts(text)
    rotary_dim = int(head_dim * (rope.pop("partial_rotary_factor", None) or text.get("partial_rotary_factor", 0.25)))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise StartupError(f"In config.json, partial_rotary_factor rotates {rotary_dim} of a head's {head_dim} values.")
    theta, positions = rope.get("rope_theta") or text.get("rope_theta", 1e7), text.get("max_position_embeddings", 2**18)
    yarn = parse_yarn(rope, theta, rotary_dim, positions)
    return Qwen35Config(
        family="qwen3_5",
        vision=parse_vision({**vision, "deepstack_visual_indexes": ()}),
        layers=layers,
        recurrent_layers=_recurrent_layers(text, layers),
        delta=_parse_delta(text),
        # Any other kind of head is left unused. Whether the checkpoint has one at all is told from its tensors.
        mtp=text.get("mtp_num_hidden_layers", 1) == 1 and not text.get("mtp_use_dedicated_embeddings"),
        width=width,
        heads=text.get("num_attention_heads", 16),
        kv_heads=text.get("num_key_value_heads", 4),
        head_dim=head_dim,
        rotary_dim=rotary_dim,
        mlp_width=text.get("intermediate_size", (experts.shared_inner or experts.inner) if experts else 12288),
        experts=experts,
        qkv_bias=False,
        qk_norm=True,
        norms_add_one=True,
        vocab_size=text.get("vocab_size", 248320),
        max_positions=max(positions, yarn.positions) if yarn else positions,
        norm_eps=text.get("rms_norm_eps", 1e-6),
        rope_theta=theta,
        yarn=yarn,
        mrope_section=tuple(rope.get("mrope_section", (11, 11, 10))),
        tied_embeddings=raw.get("tie_word_embeddings", text.get("tie_word_embeddings", False)),
        dtype=text.get("dtype") or text.get("torch_dtype", "bfloat16"),
        image_token_id=raw.get("image_token_id", 248056),
        video_token_id=raw.get("video_token_id", 248057),
        vision_start_token_id=raw.get("vision_start_token_id", 248053),
        vision_end_token_id=raw.get("vision_end_token_id", 248054),
    )


def _recurrent_layers(text: Mapping[str, Any], layers: int) -> frozenset[int]:
    interval = text.get("full_attention_interval", 4)
    kinds = text.get("layer_types") or [_LINEAR if (index + 1) % interval else _FULL for index in range(layers)]
    if len(kinds) < layers or set(kinds[:layers]) != {_FULL, _LINEAR}:
        raise StartupError(
            f"In config.json, layer_types must call each of {layers} layers {_FULL!r} or {_LINEAR!r}, and have both."
        )
    return frozenset(index for index in range(layers) if kinds[index] == _LINEAR)


def _parse_delta(text: Mapping[str, Any]) -> DeltaShapes:
    require("linear_conv_kernel_dim", text.get("linear_conv_kernel_dim", WINDOW + 1), WINDOW + 1)
    shapes = DeltaShapes(
        key_heads=text.get("linear_num_key_heads", 16),
        value_heads=text.get("linear_num_value_heads", 32),
        key_dim=text.get("linear_key_head_dim", 128),
        value_dim=text.get("linear_value_head_dim", 128),
    )
    if shapes.value_heads % shapes.key_heads:
        raise StartupError("In config.json, linear_num_value_heads must be a multiple of linear_num_key_heads.")
    return shapes
