"""The table of operations: for each its reference kernel, its test cases, and its candidates in order of preference.

A kernel is named as "module:attribute" within vl_kernels, and is looked up when it is tried.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from vl_kernels import attention, cpu
from vl_kernels.interface import Kernels
from vl_kernels.reference import lora, rotary
from vl_kernels.selection import attention_cases, layer_cases, lora_cases, quantized_cases, sampling_cases
from vl_kernels.selection.candidates import (
    CandidateSource,
    KernelCandidate,
    KernelTarget,
    in_bfloat16_from,
    numba,
    reference,
    torch_library,
    torch_on_cpu,
    triton,
    vendor,
)
from vl_kernels.selection.comparison import KernelCase
from vl_kernels.shapes import WeightKind


@dataclass(frozen=True)
class KernelOperation:
    reference: KernelCandidate  # the judge of the candidates, and the last resort
    cases: Callable[[KernelTarget], Iterable[KernelCase | sampling_cases.SamplingCase]]
    candidates: tuple[CandidateSource, ...]
    # With these, the fastest candidate on a GPU is chosen, not the first. They are checked too.
    timing_cases: Callable[[KernelTarget], Iterable[KernelCase]] | None = None
    backends: tuple[str, ...] = ()  # the values of `attention_backend` that pin this operation
    needed: Callable[[KernelTarget], bool] = lambda target: True  # if not, it is neither tested nor reported

    def candidates_for(self, target: KernelTarget) -> list[KernelCandidate]:
        return [candidate for source in self.candidates for candidate in source(target)]


_PACKED_PRODUCT = triton("gpu.quantized_linear:PackedLinear")


def _quantized_linear(kind: WeightKind, *candidates: CandidateSource) -> KernelOperation:
    def needed(target: KernelTarget) -> bool:
        return any(each.kind == kind for each in target.shapes.weight_formats)

    on_cpu = numba("cpu.linear:prepare_quantized", any_dtype=True), torch_on_cpu("quantized:prepare_dequantized")
    judge = reference("reference.quantized_linear:prepare_quantized")
    return KernelOperation(
        judge,
        partial(quantized_cases.product, kind),
        candidates + on_cpu,
        needed=needed,
    )


OPERATIONS = {
    "rms_norm": KernelOperation(
        reference("reference.norm:rms_norm"),
        layer_cases.rms_norm,
        (triton("gpu.norm:rms_norm"), numba("cpu.rows:rms_norm")),
    ),
    "add_rms_norm": KernelOperation(
        reference("reference.norm:add_rms_norm"),
        layer_cases.add_rms_norm,
        (triton("gpu.norm:add_rms_norm"), numba("cpu.rows:add_rms_norm")),
    ),
    "swiglu": KernelOperation(
        reference("reference.activation:swiglu"),
        layer_cases.swiglu,
        (triton("gpu.activation:swiglu"), numba("cpu.rows:swiglu")),
    ),
    "gelu_tanh": KernelOperation(
        reference("reference.activation:gelu_tanh"),
        layer_cases.gelu_tanh,
        (numba("cpu.rows:gelu_tanh"), torch_library("reference.activation:gelu_tanh")),
    ),
    "rope_and_cache": KernelOperation(
        reference("reference.rotary:rope_and_cache", capturable=False),
        layer_cases.rope_and_cache,
        (triton("gpu.rotary:rope_and_cache"), numba("cpu.rows:rope_and_cache")),
    ),
    "rope_and_quantize": KernelOperation(
        reference("reference.rotary:rope_and_quantize", capturable=False),
        quantized_cases.rope_and_quantize,
        (triton("gpu.rotary:rope_and_quantize"),),
        needed=lambda target: target.shapes.int8_kv_cache,
    ),
    "vision_rope": KernelOperation(
        reference("reference.rotary:vision_rope"),
        layer_cases.vision_rope,
        (triton("gpu.rotary:vision_rope"), numba("cpu.rows:vision_rope")),
    ),
    "linear": KernelOperation(
        reference("reference.linear:prepare_linear"),
        layer_cases.linear,
        (numba("cpu.linear:prepare_linear"), torch_library("linear:prepare_linear")),
    ),
    "int4_linear": _quantized_linear(
        "int4", _PACKED_PRODUCT, in_bfloat16_from((8, 0), "torch", "vendor.int4:prepare_quantized")
    ),
    "int8_linear": _quantized_linear("int8", _PACKED_PRODUCT),
    "fp8_linear": _quantized_linear(
        "fp8", in_bfloat16_from((8, 9), "scaled_mm", "gpu.fp8_linear:prepare_quantized"), _PACKED_PRODUCT
    ),
    "add_lora": KernelOperation(
        reference("reference.lora:add_lora", capturable=False),
        lora_cases.add_lora,
        (triton("gpu.lora:add_lora"), numba("cpu.lora:add_lora")),
        needed=lambda target: target.shapes.adapters,
    ),
    "decode_attention": KernelOperation(
        reference("reference.paged_attention:decode_attention", capturable=False),
        attention_cases.decode,
        (triton("gpu.paged_attention:decode_attention", tiles="decode"), numba("cpu.paged_attention:decode_attention")),
        attention_cases.decode_timing,
        backends=("triton", "reference"),
    ),
    "prefill_attention": KernelOperation(
        reference("reference.paged_attention:prefill_attention", capturable=False),
        attention_cases.prefill,
        (
            triton("gpu.paged_attention:prefill_attention", tiles="prefill"),
            vendor("vendor.flash:prefill_attention"),
            vendor("vendor.cudnn:prefill_attention", warm_up="warm_up_prefill"),
            numba("cpu.paged_attention:prefill_attention"),
        ),
        attention_cases.prefill_timing,
        backends=("triton", "flash", "cudnn", "reference"),
    ),
    "window_attention": KernelOperation(
        reference("reference.vision_attention:vision_attention", capturable=False),
        attention_cases.window,
        (triton("gpu.vision_attention:window_attention"), numba("cpu.vision_attention:vision_attention")),
        backends=("triton", "reference"),
    ),
    "full_attention": KernelOperation(
        reference("reference.vision_attention:vision_attention", capturable=False),
        attention_cases.full,
        (
            triton("gpu.vision_attention:full_attention", tiles="image"),
            vendor("vendor.flash:full_attention", vision=True),
            vendor("vendor.cudnn:full_attention", vision=True, warm_up="warm_up_full"),
            numba("cpu.vision_attention:vision_attention"),
        ),
        attention_cases.full_timing,
        backends=("triton", "flash", "cudnn", "reference"),
    ),
    # Its three stages pass data of their own, so they are chosen together.
    "sampling": KernelOperation(
        reference("sampling:REFERENCE_SAMPLING_KERNELS"),
        sampling_cases.sampling,
        (triton("gpu.sampling:KERNELS"),),
    ),
}


def assemble(chosen: Mapping[str, Any], capturable: bool) -> Kernels:
    """The set that the model calls, from a kernel for each operation that is needed."""
    quantized = {kind: chosen[f"{kind}_linear"] for kind in get_args(WeightKind) if f"{kind}_linear" in chosen}
    return Kernels(
        rope_and_cache=chosen["rope_and_cache"],
        rope_and_quantize=chosen.get("rope_and_quantize", rotary.rope_and_quantize),
        paged_attention=partial(attention.paged_attention, chosen["decode_attention"], chosen["prefill_attention"]),
        vision_rope=chosen["vision_rope"],
        vision_attention=partial(attention.vision_attention, chosen["window_attention"], chosen["full_attention"]),
        rms_norm=chosen["rms_norm"],
        add_rms_norm=chosen["add_rms_norm"],
        swiglu=chosen["swiglu"],
        gelu_tanh=chosen["gelu_tanh"],
        prepare_linear=chosen["linear"],
        prepare_quantized=quantized,
        add_lora=chosen.get("add_lora", lora.add_lora),
        sampling=chosen["sampling"],
        capturable=capturable,
        prefers_packed=set(quantized.values()) == {cpu.linear.prepare_quantized},
    )
