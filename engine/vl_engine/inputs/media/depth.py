"""Brings 16-bit samples to 8 bits. Cameras and scanners store 8, 10, 12 or 14 bits in 16, and seldom say so."""

import sys
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

_DEPTHS = (8, 10, 12, 14, 16)
_OUTLIERS = 1e-3  # a share of samples, such as a sensor's hot pixels, that may be clipped
_WHITE_IS_ZERO = 0  # a TIFF's PhotometricInterpretation
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

# Pillow knows only the little-endian form of such a file.
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", _WHITE_IS_ZERO, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


def _bits_used(samples: np.ndarray) -> int:
    """The least usual depth that holds these uint16 samples, but for outliers."""
    outliers = _OUTLIERS * np.count_nonzero(samples)
    bits = next(bits for bits in _DEPTHS if np.count_nonzero(samples > 2**bits - 1) <= outliers)
    if 8 < bits < 16:  # a dark picture that was widened from 8 bits has each byte twice, or a low byte of 0
        low = samples.astype(np.uint8)
        if not low.any() or np.array_equal(low, samples >> 8):
            return 16
    return bits


def narrowed(samples: np.ndarray) -> np.ndarray:
    """From uint16 [height, width] or [height, width, channels] to uint8. Alpha may have a depth of its own."""
    if samples.shape[2:] != (4,):
        return (samples >> (_bits_used(samples) - 8)).clip(max=255).astype(np.uint8)
    bits = _bits_used(samples[..., :3])
    depths = np.array([bits, bits, bits, max(bits, _bits_used(samples[..., 3]))], np.uint16)
    return (samples >> (depths - 8)).clip(max=255).astype(np.uint8)


def has_deep_colour(image: Image.Image) -> bool:
    """Whether it is a file of 16-bit colour that has not been decoded. Pillow will keep only the high bytes."""
    if image.mode not in ("RGB", "RGBA") or not getattr(image, "tile", None):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return image.format == "PNG" and ";16" in image.tile[0].args  # type: ignore[attr-defined]


def with_8_bits(image: Image.Image, reopen: Callable[[], Image.Image] | None) -> Image.Image:
    """`reopen` opens the image's file again, which 16-bit colour needs."""
    key, tags = image.info.get("transparency"), getattr(image, "tag_v2", {})
    if image.mode == "P" and 0 < max(colours := tags.get(ExifTags.Base.ColorMap, [0])) < 256:  # 8 bits in its 16
        image = image.copy()
        image.putpalette(colours, "RGB;L")
    if image.mode.startswith("I;16"):
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow would read a lone "plane" as 32-bit
            image.tile = [
                tile._replace(args=(image.mode, *tile.args[1:])) if tile.args[0] == "I" else tile  # type: ignore[index]
                for tile in image.tile
            ]
        samples = np.asarray(image)
    elif reopen and has_deep_colour(image):
        high = _decode_bytes(image, low=False)
        if key is None and np.count_nonzero(high[..., :3] >= 2 ** (_DEPTHS[-2] - 8)) > _OUTLIERS * high.size:
            return image
        samples = high.astype(np.uint16) << 8 | _decode_bytes(reopen(), low=True)
    else:
        return image
    pixels = narrowed(samples)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        pixels = ~pixels
    if key is not None:
        pixels = np.dstack([pixels, np.atleast_3d(samples != key).any(2) * np.uint8(255)])
    shallow = Image.fromarray(pixels)
    shallow.info = {name: value for name, value in image.info.items() if name != "transparency"}
    return shallow


def _decode_bytes(image: Image.Image, low: bool) -> np.ndarray:
    """One byte of each sample. Pillow gives the low ones if it is told that the file has the other byte order."""

    def raw_mode(mode: str) -> str:
        if mode == "LA;16B":  # it has no other order, but its four bytes can be read as they are
            return "RGBA" if low else mode
        if len(mode) == 1:  # Pillow would read a plane of an uncompressed TIFF as 8-bit
            mode += ";16L" if image.tag_v2.prefix == b"II" else ";16B"  # type: ignore[attr-defined]
        return mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]] if low else mode

    tiles = image.tile  # type: ignore[attr-defined]
    is_grey = tiles[0].args == "LA;16B"
    tiles[:] = [
        tile._replace(args=raw_mode(tile.args) if image.format == "PNG" else (raw_mode(tile.args[0]), *tile.args[1:]))
        for tile in tiles
    ]
    pixels = np.asarray(image)
    return pixels[..., [1, 1, 1, 3]] if is_grey and low else pixels
