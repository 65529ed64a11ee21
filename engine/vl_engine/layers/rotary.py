"""M-RoPE: rotary embeddings whose frequencies each follow a token's time, row or column."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_engine.layers.module import LoadContext, Module

CosSin = tuple[Tensor, Tensor]  # float32 [tokens, head_dim / 2] each


def pair_order(head_dim: int, rotary_dim: int) -> tuple[range, ...]:
    """An order of a head's dimensions in which the kernels can rotate it, if only its first `rotary_dim` turn.

    Those pair i with i + rotary_dim / 2, and the kernels i with i + head_dim / 2. Giving queries and keys the same
    order changes no score.
    """
    half, middle = rotary_dim // 2, (head_dim + rotary_dim) // 2
    parts = range(half), range(rotary_dim, middle), range(half, rotary_dim), range(middle, head_dim)
    return tuple(filter(None, parts))


class MRotaryEmbedding(Module):
    def __init__(
        self, head_dim: int, theta: float, axes: Sequence[int], multipliers: Sequence[float] = (1.0,), scale: float = 1
    ) -> None:
        """`axes` gives, for each frequency, the axis of the position that drives it. Further pairs do not turn.

        YaRN multiplies each frequency, and scales the cosines and sines.
        """
        self._theta, self._axis_list, self._multipliers, self._scale = theta, axes, multipliers, scale
        self._still_pairs = head_dim // 2 - len(axes)

    def load(self, context: LoadContext) -> None:
        turning, device = len(self._axis_list), context.copier.device
        exponents, padding = torch.arange(turning, dtype=torch.float32) / turning, (0, self._still_pairs)
        self._frequencies = F.pad(1.0 / self._theta**exponents * torch.tensor(self._multipliers), padding).to(device)
        self._axes = F.pad(torch.tensor(self._axis_list), padding).to(device)
        self._scales = F.pad(torch.full((turning,), float(self._scale)), padding, value=1).to(device)

    def __call__(self, positions: Tensor) -> CosSin:
        angles = positions.index_select(1, self._axes) * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self._scale == 1 else (cos * self._scales, sin * self._scales)
