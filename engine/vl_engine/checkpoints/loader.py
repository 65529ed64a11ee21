"""Builds one rank's model from its config, and loads a checkpoint into it."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.peft_format.merging import adapter_to_merge
from vl_engine.checkpoints.weights import RandomWeights, StoredWeights, read_headers
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.linear import aligned_size, linear_layers
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.parallel import TensorParallelGroup, TensorParallelRank
from vl_engine.layers.quantization.method import LinearMethod
from vl_engine.layers.quantization.quantized import QuantizedLinearMethod
from vl_engine.layers.quantization.schemes import UNUSED_SUFFIXES
from vl_engine.layers.tensors import StoredTensor, WeightSource
from vl_engine.models.config import MTP_PREFIX, ModelConfig, PixelConfig
from vl_engine.models.registry import family_of
from vl_engine.protocol.prefix import PAGE_SIZE
from vl_kernels import Kernels, ModelShapes


class VisionLanguageModel(Module):
    """One rank's layers. They have no tensors until `load_model` gives them some."""

    group: TensorParallelGroup
    copier: HostDeviceCopier
    dtype: torch.dtype
    pixels: PixelConfig
    vision_kernels: Kernels

    def __init__(
        self, config: ModelConfig, tp: TensorParallelRank, stored: Mapping[str, StoredTensor] | None = None
    ) -> None:
        """`stored` tells how the checkpoint lays out its matrices, and which of them are quantised."""
        if stored is not None and not any(name.startswith(MTP_PREFIX) for name in stored):
            config = dataclasses.replace(config, mtp=False)  # transformers drops the head on saving, and not its keys
        self.config, self.tp, family = config, tp, family_of(config)
        method = QuantizedLinearMethod(config.quantization, stored) if config.quantization else LinearMethod(stored)
        # The vision encoder is bound by arithmetic, so it would gain no speed from packed weights.
        self.vision = family.build_vision_encoder(LayerContext(tp.vision, method.dequantizing()))
        self.decoder = family.build_decoder(LayerContext(tp, method))


@lru_cache(maxsize=4)
def plain_model(config: ModelConfig) -> VisionLanguageModel:
    """The layers of the unquantised model on one rank, whose tensors have the shapes of transformers'."""
    return VisionLanguageModel(dataclasses.replace(config, quantization=None, mtp=False), TensorParallelRank())


def kernel_shapes(model: VisionLanguageModel) -> ModelShapes:
    """The sizes at which this rank calls the kernels on a GPU."""
    config, vision, tp = model.config, model.config.vision, model.tp
    group = config.quantization.input_multiple if config.quantization else 1
    linears = linear_layers(model.decoder)
    formats = {found for each in linears for part in each.projections for found in each.method.packed_formats(part)}
    return ModelShapes(
        heads=len(tp.share(config.heads)),
        kv_heads=len(tp.share(config.kv_heads)),
        head_dim=config.head_dim,
        hidden_size=config.width,
        intermediate_size=aligned_size(len(tp.share_groups(config.mlp_width, group))),
        vision_heads=len(tp.vision.share(vision.heads)),
        vision_head_dim=vision.head_dim,
        vision_hidden_size=vision.width,
        vision_intermediate_size=aligned_size(len(tp.vision.share(vision.mlp_width))) if vision.gated else 0,
        vocab_size=config.vocab_size,
        page_size=PAGE_SIZE,
        weight_formats=tuple(sorted(formats, key=repr)),
        int8_kv_cache=config.int8_kv_cache,
        adapters=config.adapters,
        qk_norm=config.qk_norm,
        **model.decoder.kernel_sizes(),
    )


def vision_dtype(dtype: torch.dtype) -> torch.dtype:
    """The vision encoder never runs in float16, whose range its last blocks are reported to exceed."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


def stored_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Those that are to be loaded, by the layers' names for them."""
    stored = read_headers(checkpoint.weight_files(), family_of(checkpoint.config).tensor_name)
    quantization = checkpoint.config.quantization
    unused = UNUSED_SUFFIXES if quantization and not quantization.at_load else ()
    return {name: each for name, each in stored.items() if not name.endswith(unused)}


def dequantized_tensors(checkpoint: Checkpoint, dtype_of: Callable[[str], torch.dtype]) -> dict[str, Tensor]:
    """The unquantised checkpoint that has the same weights, on the CPU. `dtype_of` gives each a type by its name."""
    stored = stored_tensors(checkpoint)
    model = VisionLanguageModel(checkpoint.config, TensorParallelRank(), stored)
    weights, head = StoredWeights(model, stored, torch.device("cpu"), progress=False), model.decoder.lm_head
    tensors = model.dequantized(weights, dtype_of)
    if head.is_stored(weights):
        name = head.projection.name
        tensors[f"{name}.weight"] = head.method.dequantized(head.projection, weights, dtype_of(name))
    plain = plain_model(checkpoint.config).tensors()
    return tensors | {name: weights.read(name, dtype_of(name)) for name in plain.keys() - tensors.keys()}


def load_model(
    checkpoint: Checkpoint,
    copier: HostDeviceCopier,
    dtype: torch.dtype,
    kernels_for: Callable[[torch.dtype], Kernels],
    group: TensorParallelGroup | None = None,
    *,
    dummy: bool = False,
    vision_only: bool = False,
) -> VisionLanguageModel:
    """`dummy` makes random weights and reads no weight file."""
    group = group or TensorParallelGroup(TensorParallelRank())
    stored = None if dummy else stored_tensors(checkpoint)
    adapter = None
    if stored and checkpoint.adapter:
        adapter = adapter_to_merge(checkpoint.adapter, checkpoint.family, plain_model(checkpoint.config), stored)
    model = VisionLanguageModel(checkpoint.config, group.tp, stored)
    model.group, model.copier, model.dtype, model.pixels = group, copier, dtype, checkpoint.pixels
    weights: WeightSource
    if stored is None:
        torch.manual_seed(0)  # so that ranks and replicas agree
        weights = RandomWeights(model, copier.device)
    else:
        progress = group.tp.rank == 0 and not vision_only
        weights = StoredWeights(model, stored, copier.device, progress, adapter)
    wide = vision_dtype(dtype)
    model.vision_kernels = kernels_for(wide)
    model.vision.load(LoadContext(weights, model.vision_kernels, group.vision, copier, wide))
    if not vision_only:
        model.decoder.load(LoadContext(weights, kernels_for(dtype), group, copier, dtype))
    return model
