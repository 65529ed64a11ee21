"""From uint8 pixels to the vision encoder's input rows, on the device."""

from torch import Tensor

from vl_engine.models.qwen.config import MERGE_SIZE, TEMPORAL_PATCH_SIZE


def cut_patches(clip: Tensor, patch_size: int) -> Tensor:
    """[frames, height, width, 3] -> [frame pairs, tokens, 4, values], each patch laid out (time, row, column, channel).

    A still image is not repeated in time, so its patches are half as long.
    """
    frames, height, width, _ = clip.shape
    depth = min(frames, TEMPORAL_PATCH_SIZE)
    rows, columns = height // (patch_size * MERGE_SIZE), width // (patch_size * MERGE_SIZE)
    cells = clip.view(frames // depth, depth, rows, MERGE_SIZE, patch_size, columns, MERGE_SIZE, patch_size * 3)
    return cells.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(frames // depth, rows * columns, MERGE_SIZE**2, -1)
