"""How a picture is cut into tiles, and the text that stands for them in a prompt."""

import math

from vl_engine.protocol.request import Media, Resize, Span

_MAX_EDGE = 4096  # transformers' own bound


def resize_to_tiles(size: tuple[int, int], min_pixels: int, max_pixels: int, tile: int) -> Resize:
    """The long side is brought within the square roots of the bounds, and then each side is stretched to whole tiles.

    Each step is rounded exactly as in transformers.
    """
    via = size
    if min_pixels > 1 or max(size) ** 2 > max_pixels:
        edge = min(max(max(size), math.isqrt(min_pixels)), math.isqrt(max_pixels))
        width, height = _with_long_side(size, edge)
        via = (width, max(height + height % 2, 1)) if size[0] >= size[1] else (max(width + width % 2, 1), height)
        if max(via) > _MAX_EDGE:
            width, height = _with_long_side(via, _MAX_EDGE)
            via = max(width, 1), max(height, 1)
    width, height = (
        max(math.ceil(side / tile), 1) * tile for side in _with_long_side(via, -(-max(via) // tile) * tile)
    )
    return Resize((width, height), "lanczos", via, tile)


def tile_spans(image: Media) -> list[Span]:
    tokens = image.grid.tokens // image.grid.t
    return [Span(0, image, range(start, start + tokens)) for start in range(0, image.grid.tokens, tokens)]


def tile_text(image: Media) -> str:
    """With one placeholder for each tile."""
    assert image.resize
    rows, columns = image.resize.rows_and_columns
    lines = [
        "".join(f"<fake_token_around_image><row_{row}_col_{column}><image>" for column in range(1, columns + 1)) + "\n"
        for row in range(1, rows + 1)
    ]
    thumbnail = "<fake_token_around_image><global-img><image><fake_token_around_image>"
    return "".join(lines) + "\n" + thumbnail if lines else thumbnail


def _with_long_side(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """The short side is rounded down."""
    aspect_ratio = size[0] / size[1]
    return (edge, int(edge / aspect_ratio)) if size[0] >= size[1] else (int(edge * aspect_ratio), edge)
