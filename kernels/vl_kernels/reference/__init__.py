"""The reference kernels, in plain torch. They judge the others, and stand in for any that is missing or wrong."""

from functools import partial

from vl_kernels import attention
from vl_kernels.interface import Kernels
from vl_kernels.linear import prepare_linear
from vl_kernels.reference import activation, lora, norm, paged_attention, rotary, sampling, vision_attention
from vl_kernels.sampling_interface import SamplingKernels

KERNELS = Kernels(
    rope_and_cache=rotary.rope_and_cache,
    rope_and_quantize=rotary.rope_and_quantize,
    paged_attention=partial(
        attention.paged_attention, paged_attention.decode_attention, paged_attention.prefill_attention
    ),
    vision_rope=rotary.vision_rope,
    vision_attention=vision_attention.vision_attention,
    rms_norm=norm.rms_norm,
    add_rms_norm=norm.add_rms_norm,
    swiglu=activation.swiglu,
    gelu_tanh=activation.gelu_tanh,
    prepare_linear=prepare_linear,
    prepare_quantized={},
    add_lora=lora.add_lora,
    sampling=SamplingKernels(sampling.process_logits, sampling.find_cutoffs, sampling.pick_tokens),
    capturable=False,
)
