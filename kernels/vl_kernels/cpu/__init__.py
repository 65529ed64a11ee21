"""Kernels for float32 on a CPU, written for Numba. This folder launches them on tensors, and jit/ has their source."""

import dataclasses
from functools import partial
from typing import get_args

from vl_kernels import attention, reference
from vl_kernels.cpu import linear, lora, paged_attention, rows, vision_attention
from vl_kernels.shapes import WeightKind

KERNELS = dataclasses.replace(
    reference.KERNELS,
    rope_and_cache=rows.rope_and_cache,
    paged_attention=partial(
        attention.paged_attention, paged_attention.decode_attention, paged_attention.prefill_attention
    ),
    vision_rope=rows.vision_rope,
    vision_attention=partial(
        attention.vision_attention, vision_attention.vision_attention, vision_attention.vision_attention
    ),
    rms_norm=rows.rms_norm,
    add_rms_norm=rows.add_rms_norm,
    swiglu=rows.swiglu,
    gelu_tanh=rows.gelu_tanh,
    prepare_linear=linear.prepare_linear,
    prepare_quantized=dict.fromkeys(get_args(WeightKind), linear.prepare_quantized),
    add_lora=lora.add_lora,
    prefers_packed=True,
)
