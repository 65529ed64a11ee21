"""Converts colours to sRGB, as a browser does: from an ICC profile, or from the wide gamut or HDR that a file names."""

import functools
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageFilter


class ColourCode(NamedTuple):
    """A colour space in the numbers of ITU-T H.273, which video, HEIC, AVIF and PNG share."""

    primaries: int
    transfer: int


_LINEAR, _PQ, _HLG = 8, 16, 18  # transfers
# The x and y of red, green and blue. A cinema's white is shown as the screen's, so both forms of P3 are the same here.
_SRGB = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
_P3 = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
_BT2020 = ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046))
_WIDE_PRIMARIES = {9: _BT2020, 11: _P3, 12: _P3}
_D65 = (0.3127, 0.329)

_HDR_WHITE_NITS = 203  # of paper and captions, by ITU-R BT.2408
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2  # of BT.2100's reference screen
_KNEE = 0.75  # light up to this share of white is kept, and all above it shares the rest of the range
_TABLE_SIDE = 65
_PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}


def needs_conversion(code: ColourCode | None) -> bool:
    return code is not None and (code.primaries in _WIDE_PRIMARIES or code.transfer in (_LINEAR, _PQ, _HLG))


def is_srgb(image: Image.Image) -> bool:
    """Whether `to_srgb` would leave its colours as they are."""
    return not needs_conversion(_code(image)) and _profile_transform(image) is None


def to_srgb(image: Image.Image) -> Image.Image:
    """An 8-bit image of any mode as RGB, without its alpha. `info` may have an `icc_profile` or a `colour_code`."""
    code, transform = _code(image), _profile_transform(image)
    is_hdr = code is not None and code.transfer in (_PQ, _HLG)  # a profile beside it is only a fallback
    if transform and not is_hdr:
        return transform.apply(_in_mode(image, transform.input_mode))
    rgb = _in_mode(image, "RGB")
    return rgb.filter(_table(code)) if needs_conversion(code) else rgb


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _code(image: Image.Image) -> ColourCode | None:
    if nclx := image.info.get("nclx_profile"):  # pillow-heif's
        return ColourCode(nclx["color_primaries"], nclx["transfer_characteristics"])
    is_linear = 0.9 < image.info.get("gamma", 0) < 1.1 and "icc_profile" not in image.info  # by a PNG's gAMA chunk
    return image.info.get("colour_code", ColourCode(1, _LINEAR) if is_linear else None)


def _profile_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Viewers ignore a profile that is damaged, or that is for another kind of picture."""
    profile = image.info.get("icc_profile")
    if not isinstance(profile, bytes):
        return None
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("L", "LA") else "RGB"
    return _transform(profile, mode) if _PROFILE_MODES.get(profile[16:20]) == mode and image.mode != "LAB" else None


def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB under any of its names, whose pixels are then kept bit for bit."""
    return (_cached_transform if len(profile) <= 2**20 else _cached_transform.__wrapped__)(profile, mode)


@functools.lru_cache(16)
def _cached_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        # Without its cache of the last pixel, a transform may be shared by threads.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    probe = Image.fromarray((_cube(6) * 255).round().astype(np.uint8)[None]).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 4 else None


@functools.lru_cache(8)
def _table(code: ColourCode) -> ImageFilter.Color3DLUT:
    light = _light(_cube(_TABLE_SIDE), code.transfer)
    if primaries := _WIDE_PRIMARIES.get(code.primaries):
        light = (light @ np.linalg.solve(_to_xyz(_SRGB), _to_xyz(primaries)).T).clip(0)
    if code.transfer in (_PQ, _HLG):
        excess = (light - _KNEE).clip(0) / (1 - _KNEE)
        light = light.clip(max=_KNEE) + (1 - _KNEE) * excess / (1 + excess)
    light = light.clip(0, 1)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, encoded.astype(np.float32))


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Linear light, in which white is 1. The curves of PQ and HLG are those of ITU-R BT.2100."""
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        nits = 10_000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (16384 / 2610)
        return nits / _HDR_WHITE_NITS
    if transfer == _HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        luminance = scene @ _to_xyz(_BT2020)[1]
        return scene * luminance[:, None] ** (_HLG_GAMMA - 1) * _HLG_PEAK_NITS / _HDR_WHITE_NITS
    if transfer == _LINEAR:
        return signal
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*primaries, _D65))
    unscaled = np.stack(colours, 1)
    return unscaled * np.linalg.solve(unscaled, white)


def _cube(side: int) -> np.ndarray:
    """[side ** 3, 3]: evenly spaced colours from 0 to 1, in which red changes fastest."""
    return np.indices((side,) * 3).reshape(3, -1)[::-1].T / (side - 1)
