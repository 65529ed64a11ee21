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
    kernel("rows:swiglu")(*_grid(tokens, both), both // 2, out.data_ptr(), address(gate_up))
    return out


def gelu_tanh(x: Tensor) -> Tensor:
    x, (tokens, width) = x.contiguous(), x.shape
    kernel("rows:gelu_tanh")(*_grid(tokens, width), width, address(x))
    return x


def rope_and_cache(
    qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, k_cache: Tensor, v_cache: Tensor, norm: QKNorm | None = None
) -> Tensor:
    (kv_heads, pages, page_size, head_dim), (tokens, width) = k_cache.shape, qkv.shape
    heads, cos, sin, slots = width // head_dim - 2 * kv_heads, cos.contiguous(), sin.contiguous(), slots.contiguous()
    kernel("rows:rope_and_cache")(
        *_grid(tokens, width),
        *(heads, kv_heads, head_dim, pages * page_size),
        *(address(qkv), address(cos), address(sin), address(slots, torch.int64), address(k_cache), address(v_cache)),
        *((True, address(norm.gains), float_bits(norm.eps)) if norm else (False, 0, 0)),
    )
    return qkv.as_strided((tokens, heads, head_dim), (width, head_dim, 1))


def vision_rope(qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    (patches, _, heads, head_dim), cos, sin = qkv.shape, cos.contiguous(), sin.contiguous()
    grid = _grid(patches, 2 * heads * head_dim)
    kernel("rows:vision_rope")(*grid, heads, head_dim, address(qkv), address(cos), address(sin))


def _normalise(x: Tensor, adds: bool, total: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    out = for_result(x, tokens, width)
    tensors = out.data_ptr(), address(x), adds, address(total), address(weight)
    kernel("rows:rms_norm")(*_grid(tokens, width), width, *tensors, float_bits(eps))
    return out


def _grid(tokens: int, width: int) -> tuple[int, int, int]:
    """The tasks, the tokens of each, and all the tokens."""
    share = TASK_FLOATS // width + 1
    return -(-tokens // share), share, tokens
