"""LoRA, which jit/lora.py computes."""

import torch
from torch import Tensor

from vl_kernels.cpu.library import address, kernel
from vl_kernels.lora import LoraRows, LoraStack


def add_lora(y: Tensor, x: Tensor, stack: LoraStack, rows: LoraRows) -> None:
    a, b, x = stack.a, stack.b, x.contiguous()
    (tokens, inputs), (_, rank, outputs) = x.shape, b.shape
    assert y.shape == (tokens, outputs) and a.shape[2] == inputs and rows.slots.shape == (tokens,)
    assert a.dtype is b.dtype is torch.float32 and a.stride(1) == inputs and b.stride(1) == outputs
    parts = a.shape[1] // rank
    kernel("lora:add_lora")(
        tokens * parts,
        *(address(y), address(x), a.data_ptr(), b.data_ptr(), address(stack.ranks, torch.int32)),
        *(address(stack.starts, torch.int64), address(rows.slots, torch.int64), address(rows.order, torch.int64)),
        *(tokens, inputs, outputs, parts, rank, a.stride(0), b.stride(0)),
    )
