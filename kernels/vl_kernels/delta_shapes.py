"""The sizes of a Gated DeltaNet layer, and the memory that its state and its kernels take. Imports no torch."""

from dataclasses import dataclass

WINDOW = 3  # earlier tokens that the convolution reads
FLA_TILE = 64  # tokens that flash-linear-attention's kernels take at once
FLA_SEQUENCES = 64  # the most chunks that they take in a step, since they need a copy of each one's state


@dataclass(frozen=True)
class DeltaShapes:
    """Value head j uses the query and key of head j // `group`."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width

    def slot_bytes(self, itemsize: int) -> int:
        return 4 * self.key_dim * self.value_width + WINDOW * self.channels * itemsize

    def journal_row_bytes(self, itemsize: int) -> int:
        return 4 * (self.value_heads + self.key_width + self.value_width) + self.channels * itemsize

    def workspace_bytes(self, tokens: int, itemsize: int) -> int:
        """The most that a GPU's kernels hold beside their input and output, which is in flash-linear-attention's.

        For each token: q, k and v; three gates; w, u, the deltas and the output; and a row of its tile's triangle,
        in two types. For each tile, the state before it. For each sequence, a copy of its first state.
        """
        matrices, tiles = self.key_dim * self.value_width, -(-tokens // FLA_TILE) + FLA_SEQUENCES
        values = self.channels + self.value_heads * (self.key_dim + FLA_TILE) + 3 * self.value_width
        per_token = values * itemsize + 4 * self.value_heads * (3 + FLA_TILE)
        return tokens * per_token + matrices * (tiles * itemsize + 4 * FLA_SEQUENCES)
