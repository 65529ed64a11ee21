"""The least time that a model's work can take on a card, from its sizes alone."""

from collections.abc import Iterable

import torch

from vl_engine.layers.linear import linear_layers
from vl_engine.layers.module import Module
from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.models.config import ModelConfig
from vl_engine.planning.gpus import Gpu
from vl_engine.planning.memory import unloaded_model
from vl_engine.protocol.request import Grid


def decode_seconds(config: ModelConfig, gpu: Gpu, ranks: int) -> float:
    """A step at batch 1 in bfloat16: each rank reads its layers, as they are packed, and its part of the head once."""
    decoder = unloaded_model(config, TensorParallelRank(size=ranks)).decoder
    head = decoder.lm_head.shard_size * config.width * torch.bfloat16.itemsize
    return (sum(layer.nbytes(torch.bfloat16) for layer in decoder.layers) + head) / gpu.bandwidth


def prefill_flops(config: ModelConfig, tokens: int) -> float:
    products = _product_flops(unloaded_model(config, TensorParallelRank()).decoder.layers) * tokens
    return products + 2 * config.layers * config.heads * config.head_dim * tokens**2  # causal attention


def encoder_flops(config: ModelConfig, grid: Grid) -> float:
    encoder, vision = unloaded_model(config, TensorParallelRank()).vision, config.vision
    merger = _product_flops([encoder.merger])
    products = (_product_flops([encoder]) - merger) * grid.patches + merger * grid.tokens
    full = len(vision.full_attention_blocks)
    keys = full * grid.h * grid.w + (vision.depth - full) * vision.window**2 * vision.token_patches
    return products + 4 * vision.width * grid.patches * keys


def first_token_seconds(config: ModelConfig, gpu: Gpu, ranks: int, image: Grid) -> float:
    """One rank encodes the image, and all share its prefill."""
    return (encoder_flops(config, image) + prefill_flops(config, image.tokens) / ranks) / gpu.flops


def _product_flops(modules: Iterable[Module]) -> int:
    """For one row."""
    return 2 * sum(each.parameters for module in modules for each in linear_layers(module))
