"""The set of kernels that the model and the sampler call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from vl_kernels.batch import Int8Pages, PagedBatch, Pages, QKNorm, Segments
from vl_kernels.linear import Linear
from vl_kernels.lora import AddLora
from vl_kernels.quantized import PrepareQuantized
from vl_kernels.sampling_interface import SamplingKernels


@dataclass(frozen=True)
class Kernels:
    """T is tokens, P patches, H query heads, KV key heads and D the head dimension. Inputs are contiguous."""

    # (qkv [T, (H + 2 KV) D], cos, sin: float32 [T, D / 2], slots: int64 [T], k_cache, v_cache, norm) -> q [T, H, D]
    # Normalises q and k if there is a norm, rotates them, and writes k and v to their slots; a slot of -1 writes
    # nothing. qkv is overwritten.
    rope_and_cache: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, QKNorm | None], Tensor]
    # The same for an 8-bit cache, with key_ranges before the norm: float32 [2, KV, D], centres and widths. It stores
    # (k - centre) / width and returns q * width. That adds a constant to a query's scores, which softmax ignores.
    rope_and_quantize: Callable[[Tensor, Tensor, Tensor, Tensor, Int8Pages, Int8Pages, Tensor, QKNorm | None], Tensor]
    # (q [T, H, D] with any token stride, k_cache, v_cache, batch) -> [T, H D]. Causal; the cache holds this step too.
    paged_attention: Callable[[Tensor, Pages, Pages, PagedBatch], Tensor]
    # (qkv [P, 3, H, D], cos, sin: float32 [P, D / 2]). Rotates q and k in place.
    vision_rope: Callable[[Tensor, Tensor, Tensor], None]
    # (qkv [P, 3, H, D], segments) -> [P, H D]
    vision_attention: Callable[[Tensor, Segments], Tensor]
    # (x [T, W], weight, eps) -> y
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    # (x, residual, weight, eps) -> (rms_norm(residual + x), residual + x). residual is overwritten.
    add_rms_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    # (gate_up [T, 2 I]) -> silu(gate) * up [T, I]. gate_up is overwritten.
    swiglu: Callable[[Tensor], Tensor]
    # (x [T, W]) -> GELU of x, in its approximation by tanh. x is overwritten.
    gelu_tanh: Callable[[Tensor], Tensor]
    # (weight [out, in], bias) -> the layer, as a function of [T, in]
    prepare_linear: Callable[[Tensor, Tensor | None], Linear]
    # By the kind of weight. If it is empty, a quantised matrix is dequantised as it is loaded.
    prepare_quantized: Mapping[str, PrepareQuantized]
    add_lora: AddLora
    sampling: SamplingKernels
    # Whether a CUDA graph can capture the model's forward pass: False if any kernel in it reads a tensor's values on
    # the host. Sampling runs outside the graphs.
    capturable: bool
    # Whether packed weights are multiplied as fast as dense ones for any number of rows. If so, a quantised head and a
    # quantised vision encoder stay packed too.
    prefers_packed: bool = False
