"""Each kernel in Triton.

A kernel is compiled once for a model: what the model fixes is a `tl.constexpr`, and what varies from step to step is
in `do_not_specialize`. Triton's autotuner is not used: the self-test picks the attention kernels' tiles at start-up.
"""

from functools import partial

from vl_kernels import attention
from vl_kernels.gpu import activation, lora, norm, paged_attention, quantized_linear, rotary, sampling, vision_attention
from vl_kernels.interface import Kernels
from vl_kernels.linear import prepare_linear
from vl_kernels.reference.activation import gelu_tanh

KERNELS = Kernels(
    rope_and_cache=rotary.rope_and_cache,
    rope_and_quantize=rotary.rope_and_quantize,
    paged_attention=partial(
        attention.paged_attention, paged_attention.decode_attention, paged_attention.prefill_attention
    ),
    vision_rope=rotary.vision_rope,
    vision_attention=partial(
        attention.vision_attention, vision_attention.window_attention, vision_attention.full_attention
    ),
    rms_norm=norm.rms_norm,
    add_rms_norm=norm.add_rms_norm,
    swiglu=activation.swiglu,
    gelu_tanh=gelu_tanh,
    prepare_linear=prepare_linear,
    prepare_quantized=dict.fromkeys(("int4", "int8", "fp8"), quantized_linear.PackedLinear),
    add_lora=lora.add_lora,
    sampling=sampling.KERNELS,
    capturable=True,
)
