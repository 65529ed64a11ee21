"""The Gated DeltaNet layer's weights, state and batch, as its kernels read them (arXiv:2412.06464).

A token's q, k and v pass through a causal convolution and SiLU, and q and k are scaled to unit length. Each value head
then updates its state S, [key, value]:

    S = decay S;  delta = beta (v - S'k);  S = S + k delta';  output = S'q / sqrt(key width)

where beta = sigmoid(b) and decay = exp(decay_rate softplus(a + dt_bias)). H is the value heads, K and V are the widths
of a key and of a value, and C is the channels: all of q, all of k, then all of v.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vl_kernels.delta_shapes import WINDOW, DeltaShapes

LENGTH_EPS = 1e-6  # under the root of a query's or key's squared length


@dataclass(frozen=True)
class DeltaWeights:
    """All are float32."""

    taps: Tensor  # [WINDOW + 1, C]; the last one weighs the current token
    decay_rate: Tensor  # [H], below 0
    dt_bias: Tensor  # [H]


@dataclass(frozen=True)
class DeltaState:
    """One layer's slots and journal, or those of all layers behind one more dimension.

    A slot stands for an exact number of tokens. One that was never written may hold anything, even NaN.
    """

    matrices: Tensor  # float32 [slots, H, K, V]
    windows: Tensor  # [slots, WINDOW, C]: the convolution's last inputs, oldest first
    # The journal: what each row of a tentative run would do to its slot.
    decays: Tensor  # float32 [rows, H]
    keys: Tensor  # float32 [rows, key heads, K]
    deltas: Tensor  # float32 [rows, H, V]
    inputs: Tensor  # [rows, C]

    @classmethod
    def empty(
        cls, shapes: DeltaShapes, layers: int, slots: int, rows: int, dtype: torch.dtype, device: torch.device
    ) -> "DeltaState":
        def new(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty((layers, *shape), dtype=dtype, device=device)

        return cls(
            matrices=new(torch.float32, slots, shapes.value_heads, shapes.key_dim, shapes.value_dim),
            windows=new(dtype, slots, WINDOW, shapes.channels),
            decays=new(torch.float32, rows, shapes.value_heads),
            keys=new(torch.float32, rows, shapes.key_heads, shapes.key_dim),
            deltas=new(torch.float32, rows, shapes.value_heads, shapes.value_dim),
            inputs=new(dtype, rows, shapes.channels),
        )

    @property
    def shapes(self) -> DeltaShapes:
        return DeltaShapes(self.keys.shape[-2], *self.matrices.shape[-3:])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.matrices, self.windows, self.decays, self.keys, self.deltas, self.inputs

    def layer(self, index: int) -> "DeltaState":
        return DeltaState(*(tensor[index] for tensor in self.tensors))


@dataclass(frozen=True)
class StateBatch:
    """The slots that one step reads and writes. Tokens and sequences are laid out as in `PagedBatch`. All are int64.

    Neighbouring decodes with one target are a run, such as a token and its draft: they are computed in order, from
    the first one's source. A slot that a step writes must not be another sequence's source in that step.

    A decode whose target is -1 is padding, and its output is 0. A chunk with that target or with no tokens is skipped.
    """

    sources: Tensor  # [decodes + chunks]: the slot that a sequence starts from; -1 for a state of zeros
    targets: Tensor  # [decodes + chunks]: the slot that gets the state after its last token
    saves: Tensor  # [tokens]: a further slot that gets the state after this token, or -1
    # [decodes]: nonzero at the first row of a run that may be taken back. It writes the journal instead of its target.
    tentative: Tensor
    query_starts: Tensor  # [decodes + chunks + 1]; the decodes' entries are not read
    num_decodes: int
    # As in PagedBatch.
    plans: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def num_chunks(self) -> int:
        return len(self.targets) - self.num_decodes


# (out [T, H V], mixed [T, C and then anything], ba [T, 2 H], weights, one layer's state, batch)
# Writes the rows of the decodes, or those of the chunks.
DeltaKernel = Callable[[Tensor, Tensor, Tensor, DeltaWeights, DeltaState, StateBatch], None]
# (all layers' state, batch, kept: int64 [decodes])
Replay = Callable[[DeltaState, StateBatch, Tensor], None]
