"""Chooses the colour behind a picture's transparent pixels, so that what is drawn on them can be seen."""

import numpy as np
from PIL import Image

from vl_engine.inputs.media.options import WHITE, Colour

_BLACK, _GREY = (0, 0, 0), (128, 128, 128)
_LIGHT, _DARK = 215, 64  # lighter than the first is lost on white, and darker than the second on black
_NOTICEABLE = 0.05  # a share of pixels


def contrasting_background(rgb: Image.Image, alpha: Image.Image) -> Colour:
    """White, unless light shapes border on the transparency: then black, or grey if there are dark ones too."""
    opacity = np.asarray(alpha)
    drawn = opacity > opacity.max() // 2
    if np.count_nonzero(drawn) > (1 - _NOTICEABLE) * drawn.size:  # such as a window with round corners
        return WHITE
    inner = drawn.copy()
    inner[1:] &= drawn[:-1]
    inner[:-1] &= drawn[1:]
    inner[:, 1:] &= drawn[:, :-1]
    inner[:, :-1] &= drawn[:, 1:]
    brightness = np.asarray(rgb.convert("L"))
    outline = brightness[drawn & ~inner]
    if np.count_nonzero(outline > _LIGHT) <= _NOTICEABLE * outline.size:
        return WHITE
    dark_outline = np.count_nonzero(outline < _DARK) > _NOTICEABLE * outline.size
    dark_inside = np.count_nonzero(inner & (brightness < _DARK)) > _NOTICEABLE * np.count_nonzero(drawn)
    return _GREY if dark_outline or dark_inside else _BLACK
