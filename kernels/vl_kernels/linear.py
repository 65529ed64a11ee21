"""Matrix products with a fixed weight: cuBLAS's on a GPU, and oneDNN's on a CPU."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor], Tensor]  # [tokens, in] -> [tokens, out]

# oneDNN picks a weight's layout for a number of rows. The layout for 16 serves one row and thousands as well.
PACKED_FOR_ROWS = 16


def prepare_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """In float32 on a CPU, the result holds a packed copy of the weight and not the weight itself.

    `F.linear` repacks its weight on every call there, which at decode sizes takes longer than the product. These
    operators are private, but no public one keeps a packed weight: at 4 to 16 rows, the best takes 1.4 times as long.
    """
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return partial(F.linear, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), PACKED_FOR_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    # A copy, as a view would keep a whole mapped checkpoint file alive.
    own_bias = None if bias is None else bias.detach().clone()
    return lambda x: product(x, packed, own_bias, "none", [], "")


def in_float32(product: Linear) -> Linear:
    """For inputs of any type."""
    return lambda x: product(x) if x.dtype is torch.float32 else product(x.float()).to(x.dtype)
