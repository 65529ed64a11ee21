"""M-RoPE positions: where each token of a prompt stands in time, height and width."""

from collections.abc import Callable

import numpy as np

from vl_engine.models.qwen.config import MERGE_SIZE
from vl_engine.protocol.request import Prompt, Span


def grid_positions(span: Span) -> np.ndarray:
    """[the span's tokens, 3]: each one's frame pair, row and column, counted from the span's first."""
    rows, columns = span.media.grid.h // MERGE_SIZE, span.media.grid.w // MERGE_SIZE
    return np.indices(((span.end - span.start) // (rows * columns), rows, columns)).reshape(3, -1).T


def prompt_positions(prompt: Prompt, within: Callable[[Span], np.ndarray] = grid_positions) -> tuple[np.ndarray, int]:
    """Returns the positions, int64 [tokens, 3], and the offset from a later token's index to its position."""
    positions = np.repeat(np.arange(len(prompt.token_ids))[:, None], 3, axis=1)
    offset, done = 0, 0
    for span in prompt.spans:
        positions[done : span.start] += offset
        block = within(span) + span.start + offset
        positions[span.start : span.end] = block
        offset, done = int(block.max()) + 1 - span.end, span.end
    positions[done:] += offset
    return positions, offset
