"""Gives transformers a quantised model as plain weights, and makes it round what the engine rounds besides them.

transformers needs a further library for each format, and misreads some of their lists of skipped modules.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import dequantized_tensors, plain_model
from vl_engine.layers.attention import key_ranges, probes
from vl_engine.layers.rotary import pair_order
from vl_engine.models.config import ModelConfig
from vl_kernels import Int8Pages, QuantizedMatrix
from vl_kernels.device import has_fp8


def unquantized_model(checkpoint: Checkpoint, config: Any, dtypes: dict[str, torch.dtype]) -> Any:
    """`config` is transformers' own. The weights are as the engine reads them, so that reading is not verified."""
    for part in config, config.text_config:
        for key in "quantization_config", "compression_config":
            vars(part).pop(key, None)
    vision = {name.removesuffix(".weight") for name in plain_model(checkpoint.config).vision.tensors()}
    tensors = dequantized_tensors(
        checkpoint, lambda name: dtypes["vision_config" if name.removesuffix(".weight") in vision else ""]
    )
    # transformers renames the old names only for the models that were published with them.
    tensors = {checkpoint.family.transformers_name(name): each for name, each in tensors.items()}
    model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=dtypes)


@contextmanager
def rounding_like_the_engine(decoder: Any, config: ModelConfig, dtype: torch.dtype) -> Iterator[None]:
    """The errors are others than the engine's, but of the same size, which is what the allowance is taken from."""
    schemes = config.quantization.schemes if config.quantization and dtype == torch.bfloat16 else ()
    fp8_activations = any(each.format.fp8_activations for each in schemes)
    fp8_activations &= torch.cuda.is_available() and has_fp8(torch.device("cuda"))
    with ExitStack() as undo:
        for index, layer in enumerate(decoder.layers):
            if config.int8_kv_cache and index not in config.recurrent_layers:
                keys, values = (
                    layer.self_attn.k_norm if config.qk_norm else layer.self_attn.k_proj,
                    layer.self_attn.v_proj,
                )
                centres, widths = _ranges_before_rope(decoder, layer, config)
                undo.enter_context(keys.register_forward_hook(partial(_through_int8, centres, widths)))
                undo.enter_context(values.register_forward_hook(partial(_through_int8, 0, torch.ones_like(widths))))
            for module in layer.modules():
                if fp8_activations and isinstance(module, nn.Linear):
                    undo.enter_context(module.register_forward_pre_hook(_through_fp8))
        yield


@torch.no_grad()
def _ranges_before_rope(decoder: Any, layer: Any, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """A hook sees the keys unturned, when their centre is their bias. The widths are the engine's."""
    gains = layer.input_layernorm.weight
    states, positions = (torch.from_numpy(each).to(gains.device) for each in probes(config.width, config.max_positions))
    keys = layer.self_attn.k_proj(layer.input_layernorm(states.to(gains.dtype))).unflatten(1, (-1, config.head_dim))
    keys = layer.self_attn.k_norm(keys) if config.qk_norm else keys
    frequencies = decoder.rotary_emb.inv_freq.float()
    angles = positions[:, :1] * F.pad(frequencies, (0, config.head_dim // 2 - len(frequencies)))
    order = torch.tensor([index for part in pair_order(config.head_dim, 2 * len(frequencies)) for index in part])
    widths = key_ranges(keys[:, :, order], (angles.cos(), angles.sin()))[1]
    return keys.float().mean(0), widths[:, order.argsort()]


def _through_int8(centres: Tensor | int, widths: Tensor, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    rounded = Int8Pages.of((output.reshape(-1, *widths.shape) - centres) / widths)
    return (rounded.codes * rounded.scales[..., None] * widths + centres).view(output.shape).to(output.dtype)


def _through_fp8(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    (x,) = inputs
    return QuantizedMatrix.fp8_of(x.flatten(0, -2)).dequantized().view_as(x).to(x.dtype)
