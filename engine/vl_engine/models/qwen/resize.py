"""The size to which an image or a video's frames are resized."""

import math

from vl_engine.protocol.request import Resize


def smart_resize(
    size: tuple[int, int], min_pixels: int, max_pixels: int, token_side: int, frames: int = 1
) -> tuple[int, int]:
    """The nearest size in whole tokens whose area, over all `frames`, is within the bounds.

    It is rounded exactly as in the model's training.
    """
    area = frames * size[0] * size[1]
    across, down = (round(side / token_side) for side in size)  # a half goes to the even neighbour
    if frames * across * down * token_side**2 > max_pixels:
        shrink = math.sqrt(area / max_pixels)
        across, down = (max(math.floor(side / shrink / token_side), 1) for side in size)
    elif frames * across * down * token_side**2 < min_pixels:
        grow = math.sqrt(min_pixels / area)
        across, down = (math.ceil(side * grow / token_side) for side in size)
    return across * token_side, down * token_side


def resize_picture(size: tuple[int, int], min_pixels: int, max_pixels: int, token_side: int) -> Resize:
    return Resize(smart_resize(size, min_pixels, max_pixels, token_side))
