"""RMSNorm, the activations and the rotary embeddings, which jit/rows.py computes."""

import torch
from torch import Tensor

from vl_kernels.batch import QKNorm
from vl_kernels.cpu.huge_pages import for_result
from vl_kernels.cpu.library import address, float_bits, kernel

TASK_FLOATS = 2**14  # fewer are not worth a thread


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    return _normalise(x, False, x, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    assert x.shape == residual.shape
    residual = residual.contiguous()
    return _normalise(x.contiguous(), True, residual, weight, eps), residual


def swiglu(gate_up: Tensor) -> Tensor:
    gate_up, (tokens, both) = gate_up.contiguous(), gate_up.shape
    out = for_result(gate_up, tokens, both // 2)
    kernel("rows:swiglu", dtype=out.dtype)(*_grid(tokens, both), both // 2, out.data_ptr(), address(gate_up, out.dtype))
    return out


def gelu_tanh(x: Tensor) -> Tensor:
    x, (tokens, width) = x.contiguous(), x.shape
    kernel("rows:gelu_tanh", dtype=x.dtype)(*_grid(tokens, width), width, address(x, x.dtype))
    return x


def rope_and_cache(
    qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, k_cache: Tensor, v_cache: Tensor, norm: QKNorm | None = None
) -> Tensor:
    (kv_heads, pages, page_size, head_dim), (tokens, width) = k_cache.shape, qkv.shape
    heads, cos, sin, slots = width // head_dim - 2 * kv_heads, cos.contiguous(), sin.contiguous(), slots.contiguous()
    dtype, norm_arguments = qkv.dtype, (False, 0, False, 0)
    if norm:
        gains = norm.gains.float()
        norm_arguments = True, address(gains), norm.gains.dtype is torch.bfloat16, float_bits(norm.eps)
    kernel("rows:rope_and_cache", dtype=dtype)(
        *_grid(tokens, width),
        *(heads, kv_heads, head_dim, pages * page_size),
        *(address(qkv, dtype), address(cos), address(sin), address(slots, torch.int64)),
        *(address(k_cache, dtype), address(v_cache, dtype)),
        *norm_arguments,
    )
    return qkv.as_strided((tokens, heads, head_dim), (width, head_dim, 1))


def vision_rope(qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    (patches, _, heads, head_dim), cos, sin = qkv.shape, cos.contiguous(), sin.contiguous()
    grid = _grid(patches, 2 * heads * head_dim)
    tensors = address(qkv, qkv.dtype), address(cos), address(sin)
    kernel("rows:vision_rope", dtype=qkv.dtype)(*grid, heads, head_dim, *tensors)


def _normalise(x: Tensor, adds: bool, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    (tokens, width), gains = x.shape, weight.float()
    out = for_result(x, tokens, width)
    tensors = (
        out.data_ptr(),
        address(x, x.dtype),
        adds,
        address(total, x.dtype),
        address(gains),
        weight.dtype is torch.bfloat16,
    )
    kernel("rows:rms_norm", dtype=x.dtype)(*_grid(tokens, width), width, *tensors, float_bits(eps))
    return out


def _grid(tokens: int, width: int) -> tuple[int, int, int]:
    """The tasks, the tokens of each, and all the tokens."""
    share = TASK_FLOATS // width + 1
    return -(-tokens // share), share, tokens
