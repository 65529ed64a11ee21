"""Chooses the colour behind a picture's transparent pixels, so that what is drawn on them can be seen."""

import numpy as np
from PIL import Image

from vl_engine.inputs.media.options import WHITE, Colour

_BLACK, _GREY = (0, 0, 0), (128, 128, 128)
_LIGHT, _DARK = 215, 110  # a brightness above the first is lost on white, and all channels below the second on black
_FAINT = 64  # an opacity
_STRAY_PIXELS = 12  # fewer than a small letter has
_DARK_SHARE = 0.05


def contrasting_background(rgb: Image.Image, alpha: Image.Image) -> Colour:
    """White, unless light shapes border on the transparency: then black, or grey if there are dark ones too."""
    opacity = np.asarray(alpha)
    drawn = opacity > min(opacity.max() // 2, _FAINT)
    corner = max(min(drawn.shape) // 8, 1)
    if drawn[corner:-corner].all() and drawn[:, corner:-corner].all():  # such as a window with round corners
        return WHITE
    inner = drawn.copy()
    inner[1:] &= drawn[:-1]
    inner[:-1] &= drawn[1:]
    inner[:, 1:] &= drawn[:, :-1]
    inner[:, :-1] &= drawn[:, 1:]
    outline = drawn & ~inner
    if np.count_nonzero(np.asarray(rgb.convert("L"))[outline] > _LIGHT) <= _STRAY_PIXELS:
        return WHITE
    red, green, blue = (np.asarray(channel) < _DARK for channel in rgb.split())
    dark = red & green & blue & drawn
    # Dark text inside a light halo counts too.
    if np.count_nonzero(dark[outline]) > _STRAY_PIXELS or dark.sum() > _DARK_SHARE * drawn.sum():
        return _GREY
    return _BLACK
