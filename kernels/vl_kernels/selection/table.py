"""Every operation that the model and the sampler call, each declared once: its contract, cases and candidates.

A kernel is named as "module:attribute" within vl_kernels, and is imported when it is tried.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from vl_kernels import attention
from vl_kernels.attention import PagedKernel, VisionKernel
from vl_kernels.batch import Int8Pages, PagedBatch, Pages, QKNorm, Segments
from vl_kernels.delta import DeltaKernel, DeltaState, DeltaWeights, Replay, StateBatch
from vl_kernels.experts import PrepareExperts, Route
from vl_kernels.linear import Linear
from vl_kernels.lora import AddLora
from vl_kernels.quantized import Fp8Layout, Fp8Rows, PrepareQuantized
from vl_kernels.sampling_interface import SamplingKernels
from vl_kernels.selection import (
    attention_cases,
    delta_cases,
    expert_cases,
    layer_cases,
    lora_cases,
    quantized_cases,
    sampling_cases,
)
from vl_kernels.selection.candidates import (
    CandidateSource,
    KernelTarget,
    flash_linear_attention,
    in_bfloat16_from,
    numba,
    numba_product,
    on_data_centre_gpus,
    reference,
    torch_library,
    torch_on_cpu,
    triton,
    triton_with_pdl,
    vendor,
)
from vl_kernels.selection.operation import ALL_GRAPHS, DECODER_GRAPHS, VISION_GRAPHS, ChosenKernel, Operation
from vl_kernels.selection.quantized_candidates import has_scaled_mm, packed, scaled_mm
from vl_kernels.shapes import WeightKind

_FLOAT32 = (torch.float32,)


def _quantized_linear(kind: WeightKind, *candidates: CandidateSource) -> Operation[PrepareQuantized]:
    def needed(target: KernelTarget) -> bool:
        return any(each.kind == kind for each in target.shapes.weight_formats)

    on_cpu = numba("cpu.linear:prepare_quantized", dtypes=None), torch_on_cpu("quantized:prepare_dequantized")
    judge = reference("reference.quantized_linear:prepare_quantized")
    cases, timed = partial(quantized_cases.product, kind), partial(quantized_cases.product_timing, kind)
    return Operation(judge, cases, candidates + on_cpu, timing_cases=timed, timed_in_graph=True, needed=needed)


def _has_states(target: KernelTarget) -> bool:
    return target.shapes.delta is not None


class Kernels:
    """T is tokens, P patches, H query heads, KV key heads and D the head dimension. Inputs are contiguous."""

    # (x [T, W], weight, eps) -> y. The weight has x's type, or is float32.
    rms_norm = Operation[Callable[[Tensor, Tensor, float], Tensor]](
        reference("reference.norm:rms_norm"),
        layer_cases.rms_norm,
        (triton_with_pdl("gpu.norm:rms_norm"), numba("cpu.rows:rms_norm")),
        timing_cases=layer_cases.rms_norm,
        timed_in_graph=True,
    )
    # (x, residual, weight, eps) -> (rms_norm(residual + x), residual + x). residual is overwritten.
    add_rms_norm = Operation[Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]](
        reference("reference.norm:add_rms_norm"),
        layer_cases.add_rms_norm,
        (triton_with_pdl("gpu.norm:add_rms_norm"), numba("cpu.rows:add_rms_norm")),
        timing_cases=layer_cases.add_rms_norm,
        timed_in_graph=True,
    )
    # (x, residual, weight, bias, eps) -> (LayerNorm of residual + x, residual + x). residual is overwritten.
    add_layer_norm = Operation[Callable[[Tensor, Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]](
        reference("reference.norm:add_layer_norm"),
        layer_cases.add_layer_norm,
        (triton("gpu.layer_norm:add_layer_norm"), torch_on_cpu("reference.norm:add_layer_norm")),
        graphs=VISION_GRAPHS,
        needed=lambda target: not target.shapes.vision_intermediate_size,
    )
    # (gate_up [T, 2 I]) -> silu(gate) * up [T, I]. gate_up is overwritten.
    swiglu = Operation[Callable[[Tensor], Tensor]](
        reference("reference.activation:swiglu"),
        layer_cases.swiglu,
        (triton_with_pdl("gpu.activation:swiglu"), numba("cpu.rows:swiglu")),
        timing_cases=layer_cases.swiglu,
        timed_in_graph=True,
    )
    # (x [T, W]) -> GELU of x, in its approximation by tanh. x is overwritten.
    gelu_tanh = Operation[Callable[[Tensor], Tensor]](
        reference("reference.activation:gelu_tanh"),
        layer_cases.gelu_tanh,
        (numba("cpu.rows:gelu_tanh"), torch_library("reference.activation:gelu_tanh")),
        graphs=VISION_GRAPHS,
    )
    # (qkv [T, (H + 2 KV) D], cos, sin: float32 [T, D / 2], slots: int64 [T], k_cache, v_cache, norm) -> q [T, H, D]
    # Normalises q and k if there is a norm, rotates them, and writes k and v to their slots; a slot of -1 writes
    # nothing. qkv is overwritten.
    rope_and_cache = Operation[Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, QKNorm | None], Tensor]](
        reference("reference.rotary:rope_and_cache", capturable=False),
        layer_cases.rope_and_cache,
        (triton_with_pdl("gpu.rotary:rope_and_cache"), numba("cpu.rows:rope_and_cache")),
        timing_cases=layer_cases.rope_and_cache,
        timed_in_graph=True,
        graphs=DECODER_GRAPHS,
    )
    # The same for an 8-bit cache, with key_ranges before the norm: float32 [2, KV, D], centres and widths. It stores
    # (k - centre) / width and returns q * width. That adds a constant to a query's scores, which softmax ignores.
    rope_and_quantize = Operation[
        Callable[[Tensor, Tensor, Tensor, Tensor, Int8Pages, Int8Pages, Tensor, QKNorm | None], Tensor]
    ](
        reference("reference.rotary:rope_and_quantize", capturable=False),
        quantized_cases.rope_and_quantize,
        (triton("gpu.rotary:rope_and_quantize"),),
        graphs=DECODER_GRAPHS,
        needed=lambda target: target.shapes.int8_kv_cache,
    )
    # (qkv [P, 3, H, D], cos, sin: float32 [P, D / 2]). Rotates q and k in place.
    vision_rope = Operation[Callable[[Tensor, Tensor, Tensor], None]](
        reference("reference.rotary:vision_rope"),
        layer_cases.vision_rope,
        (triton("gpu.rotary:vision_rope"), numba("cpu.rows:vision_rope")),
        graphs=VISION_GRAPHS,
    )
    # (weight [out, in], bias) -> the layer, as a function of [T, in]
    prepare_linear = Operation[Callable[[Tensor, Tensor | None], Linear]](
        reference("reference.linear:prepare_linear"),
        layer_cases.linear,
        (numba_product("cpu.linear:prepare_linear"), torch_library("linear:prepare_linear")),
    )
    int4_linear = _quantized_linear("int4", packed, in_bfloat16_from((8, 0), "torch", "vendor.int4:prepare_quantized"))
    int8_linear = _quantized_linear("int8", packed)
    fp8_linear = _quantized_linear("fp8", scaled_mm, packed)
    # (x, residual or None, weight, eps, layout) -> the norm of x + residual, in FP8. residual is overwritten.
    rms_norm_fp8 = Operation[Callable[[Tensor, Tensor | None, Tensor, float, Fp8Layout], Fp8Rows]](
        reference("reference.fp8_rows:rms_norm_fp8"),
        quantized_cases.rms_norm_fp8,
        (triton("gpu.fp8_rows:rms_norm_fp8"),),
        graphs=DECODER_GRAPHS,
        needed=has_scaled_mm,
    )
    # (gate_up [T, 2 I], layout) -> silu(gate) * up, in FP8
    swiglu_fp8 = Operation[Callable[[Tensor, Fp8Layout], Fp8Rows]](
        reference("reference.fp8_rows:swiglu_fp8"),
        quantized_cases.swiglu_fp8,
        (triton("gpu.fp8_rows:swiglu_fp8"),),
        graphs=DECODER_GRAPHS,
        needed=has_scaled_mm,
    )
    route = Operation[Route](
        reference("reference.experts:route"),
        expert_cases.route,
        (triton("gpu.routing:route"), numba("cpu.experts:route", dtypes=None)),
        graphs=DECODER_GRAPHS,
        needed=lambda target: target.shapes.experts is not None,
    )
    prepare_experts = Operation[PrepareExperts](
        reference("reference.experts:prepare_experts", capturable=False),
        expert_cases.experts,
        (
            triton("gpu.experts:FusedExperts"),
            on_data_centre_gpus("grouped_mm", "gpu.grouped_experts:GroupedExperts"),
            numba("cpu.experts:PackedExperts", dtypes=None),
        ),
        graphs=DECODER_GRAPHS,
        timing_cases=expert_cases.experts_timing,
        needed=lambda target: target.shapes.experts is not None,
    )
    add_lora = Operation[AddLora](
        reference("reference.lora:add_lora", capturable=False),
        lora_cases.add_lora,
        (triton("gpu.lora:add_lora"), numba("cpu.lora:add_lora", _FLOAT32)),
        graphs=frozenset({"adapter"}),
        needed=lambda target: target.shapes.adapters,
    )
    decode_attention = Operation[PagedKernel](
        reference("reference.paged_attention:decode_attention", capturable=False),
        attention_cases.decode,
        (triton("gpu.paged_attention:decode_attention", tiles="decode"), numba("cpu.paged_attention:decode_attention")),
        graphs=DECODER_GRAPHS,
        timing_cases=attention_cases.decode_timing,
        backends=("triton", "reference"),
    )
    prefill_attention = Operation[PagedKernel](
        reference("reference.paged_attention:prefill_attention", capturable=False),
        attention_cases.prefill,
        (
            triton("gpu.paged_attention:prefill_attention", tiles="prefill"),
            vendor("vendor.flash:prefill_attention"),
            vendor("vendor.cudnn:prefill_attention", warm_up="warm_up_prefill"),
            numba("cpu.paged_attention:prefill_attention"),
        ),
        graphs=frozenset({"mixed"}),
        timing_cases=attention_cases.prefill_timing,
        backends=("triton", "flash", "cudnn", "reference"),
    )
    window_attention = Operation[VisionKernel](
        reference("reference.vision_attention:vision_attention", capturable=False),
        attention_cases.window,
        (triton("gpu.vision_attention:window_attention"), numba("cpu.vision_attention:vision_attention", _FLOAT32)),
        graphs=VISION_GRAPHS,
        backends=("triton", "reference"),
    )
    # (qkv, segments, cos, sin): `vision_rope` and `window_attention` in one pass. Without a kernel for it, those two
    # serve in turn, so no graph holds its reference.
    rotary_windows = Operation[Callable[[Tensor, Segments, Tensor, Tensor], Tensor]](
        reference("reference.vision_attention:rotary_windows"),
        attention_cases.rotary_windows,
        (triton("gpu.vision_attention:window_attention"),),
        graphs=frozenset(),
        backends=("triton", "reference"),
        needed=lambda target: target.platform != "cpu",
    )
    full_attention = Operation[VisionKernel](
        reference("reference.vision_attention:vision_attention", capturable=False),
        attention_cases.full,
        (
            triton("gpu.vision_attention:full_attention", tiles="image"),
            vendor("vendor.flash:full_attention", vision=True),
            vendor("vendor.cudnn:full_attention", vision=True, warm_up="warm_up_full"),
            numba("cpu.vision_attention:vision_attention", _FLOAT32),
        ),
        graphs=VISION_GRAPHS,
        timing_cases=attention_cases.full_timing,
        backends=("triton", "flash", "cudnn", "reference"),
    )
    delta_decode = Operation[DeltaKernel](
        reference("reference.delta:decode", capturable=False),
        delta_cases.decode,
        (triton("gpu.delta:decode"), numba("cpu.delta:decode")),
        graphs=DECODER_GRAPHS,
        needed=_has_states,
    )
    delta_prefill = Operation[DeltaKernel](
        reference("reference.delta:prefill", capturable=False),
        delta_cases.prefill,
        (triton("gpu.delta:prefill"), flash_linear_attention("vendor.fla:prefill"), numba("cpu.delta:prefill")),
        graphs=frozenset({"mixed"}),
        timing_cases=delta_cases.prefill_timing,
        needed=_has_states,
    )
    # Gives each tentative run's target the state after as many of its rows as `kept` says at its first, if only 0.
    delta_replay = Operation[Replay](
        reference("reference.delta:replay", capturable=False),
        delta_cases.replay,
        (triton("gpu.delta:replay"), numba("cpu.delta:replay")),
        graphs=frozenset(),
        needed=_has_states,
    )
    # (x [T, heads x V], mixed [T, anything and then z], gain: float32 [V], eps) -> each head's RMSNorm, times SiLU(z)
    # x is overwritten.
    gated_norm = Operation[Callable[[Tensor, Tensor, Tensor, float], Tensor]](
        reference("reference.delta:gated_norm"),
        delta_cases.gated_norm,
        (triton("gpu.delta:gated_norm"), numba("cpu.delta:gated_norm")),
        graphs=DECODER_GRAPHS,
        needed=_has_states,
    )
    # Its three stages pass data of their own, so they are chosen together.
    sampling = Operation[SamplingKernels](
        reference("sampling:REFERENCE_SAMPLING_KERNELS"),
        sampling_cases.sampling,
        (triton("gpu.sampling:KERNELS"),),
        graphs=frozenset(),
    )

    def __init__(self, chosen: Mapping[str, ChosenKernel]) -> None:
        """`chosen` is by operation. `select_kernels` and `self_test` make it."""
        self.chosen = chosen
        for name, choice in chosen.items():
            setattr(self, name, choice.kernel)
        uncapturable = (OPERATIONS[name].graphs for name, choice in chosen.items() if not choice.capturable)
        self.capturable = ALL_GRAPHS.difference(*uncapturable)
        self._fuses_rotary = "rotary_windows" in chosen and chosen["rotary_windows"].candidate.backend != "reference"

        quantized = {kind: chosen[f"{kind}_linear"] for kind in get_args(WeightKind) if f"{kind}_linear" in chosen}
        # By the kind of weight. If it is empty, a quantised matrix is dequantised as it is loaded.
        self.prepare_quantized: Mapping[str, PrepareQuantized] = {kind: each.kernel for kind, each in quantized.items()}
        # Whether packed weights are multiplied as fast as dense ones for any number of rows. If so, a quantised head
        # and a quantised vision encoder stay packed too.
        self.prefers_packed = {each.candidate.backend for each in quantized.values()} == {"numba"}

    def paged_attention(self, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch) -> Tensor:
        """q [T, H, D], with any token stride -> [T, H D]. Causal; the cache holds this step too."""
        return attention.paged_attention(self.decode_attention, self.prefill_attention, q, k_cache, v_cache, batch)

    def gated_delta(
        self, mixed: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: StateBatch
    ) -> Tensor:
        """The value heads' outputs, side by side. The arguments are a `DeltaKernel`'s."""
        out = mixed.new_empty((len(mixed), state.shapes.value_width))
        if batch.num_decodes:
            self.delta_decode(out, mixed, ba, weights, state, batch)
        if batch.num_chunks:  # second, because chunks may take the rows of padding decodes
            self.delta_prefill(out, mixed, ba, weights, state, batch)
        return out

    def vision_attention(self, qkv: Tensor, segments: Segments) -> Tensor:
        """qkv [P, 3, H, D] -> [P, H D]"""
        return attention.vision_attention(self.window_attention, self.full_attention, qkv, segments)

    def rotary_attention(self, qkv: Tensor, cos: Tensor, sin: Tensor, segments: Segments) -> Tensor:
        """`vision_attention` after `vision_rope`. qkv is overwritten."""
        if self._fuses_rotary and segments.longest <= attention.WINDOW:
            return self.rotary_windows(qkv, segments, cos, sin)
        self.vision_rope(qkv, cos, sin)
        return self.vision_attention(qkv, segments)


OPERATIONS: dict[str, Operation[Any]] = {
    name: each for name, each in vars(Kernels).items() if isinstance(each, Operation)
}
