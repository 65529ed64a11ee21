"""The least time that a model's work can take on a card, from its sizes alone."""

import torch

from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.models.config import ModelConfig
from vl_engine.planning.gpus import Gpu
from vl_engine.planning.memory import unloaded_model
from vl_engine.protocol.request import Grid

_ENDLESS = 2**30  # tokens, which between them read every weight


def decode_seconds(config: ModelConfig, gpu: Gpu, ranks: int, tokens: int = 1) -> float:
    """In bfloat16, each rank reads what a step's tokens need of its layers, as they are packed, and its head once."""
    decoder = unloaded_model(config, TensorParallelRank(size=ranks)).decoder
    head = decoder.lm_head.shard_size * config.width * torch.bfloat16.itemsize
    return (sum(layer.read_bytes(tokens, torch.bfloat16) for layer in decoder.layers) + head) / gpu.bandwidth


def step_growth(config: ModelConfig, gpu: Gpu, ranks: int) -> tuple[float, float]:
    """The `growth_s` and `growth_rate` of `Rates`. Both are 0 if every token reads every weight."""
    one, two, many = (decode_seconds(config, gpu, ranks, tokens) for tokens in (1, 2, _ENDLESS))
    return (many - one, (two - one) / (many - one)) if many > one else (0.0, 0.0)


def prefill_flops(config: ModelConfig, tokens: int) -> float:
    products = 2 * tokens * sum(each.parameters for each in unloaded_model(config, TensorParallelRank()).decoder.layers)
    attending = config.layers - len(config.recurrent_layers)
    return products + 2 * attending * config.heads * config.head_dim * tokens**2  # causal attention


def encoder_flops(config: ModelConfig, grid: Grid) -> float:
    encoder, vision = unloaded_model(config, TensorParallelRank()).vision, config.vision
    merger = 2 * encoder.merger.parameters
    products = (2 * encoder.parameters - merger) * grid.patches + merger * grid.tokens
    full = len(vision.full_attention_blocks)
    keys = full * grid.h * grid.w + (vision.depth - full) * vision.window**2 * vision.token_patches
    return products + 4 * vision.width * grid.patches * keys


def first_token_seconds(config: ModelConfig, gpu: Gpu, ranks: int, image: Grid) -> float:
    """One rank encodes the image, and all share its prefill, which is bound by arithmetic or by reading weights."""
    arithmetic = prefill_flops(config, image.tokens) / ranks / gpu.flops
    return encoder_flops(config, image) / gpu.flops + max(arithmetic, decode_seconds(config, gpu, ranks, image.tokens))
