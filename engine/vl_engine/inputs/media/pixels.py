"""Converts decoded pixels to upright sRGB, and resizes them as transformers does."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media.bands import resample_in_bands
from vl_engine.inputs.media.colour import to_srgb
from vl_engine.inputs.media.depth import with_8_bits
from vl_engine.inputs.media.options import WHITE, Colour, Size
from vl_engine.inputs.media.transparency import contrasting_background
from vl_engine.protocol.request import Resize

if TYPE_CHECKING:
    from torch import Tensor

_SWAP_SIDES = (
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
)


def upright_size(size: Size, orientation: Image.Transpose | None) -> Size:
    return (size[1], size[0]) if orientation in _SWAP_SIDES else size


def with_square_pixels(size: Size, pixel_aspect: float) -> Size:
    """The size at which viewers show pixels that are so many times as wide as high. No side shrinks."""
    width, height = size
    if not 1 / 4 <= pixel_aspect <= 4:
        return size
    return (round(width * pixel_aspect), height) if pixel_aspect > 1 else (width, round(height / pixel_aspect))


def check_size(size: Size, settings: InputSettings, param: str, subject: str | None = None) -> None:
    """`subject` names the picture in an error, where it is only a part of `param`."""
    if size[0] * size[1] > settings.max_image_pixels:
        raise RequestError(
            f"{subject or param} is {size[0]}x{size[1]}, over the limit of {settings.max_image_pixels} pixels "
            "(max_image_pixels). Scale it down.",
            param,
        )
    check_shape(size, settings, param, subject)


def check_shape(size: Size, settings: InputSettings, param: str, subject: str | None = None) -> None:
    stated = f"{subject or param} is {size[0]}x{size[1]}"
    if min(size) < 1:
        raise RequestError(f"{stated}, and so has no pixels.", param)
    if max(size) / min(size) > settings.max_aspect_ratio:
        raise RequestError(
            f"{stated}; one side may be at most {settings.max_aspect_ratio:g} times the other (max_aspect_ratio). "
            "Crop or pad it.",
            param,
        )


def upright_rgb(
    image: Image.Image,
    orientation: Image.Transpose | None,
    background: Colour,
    reopen: Callable[[], Image.Image] | None = None,
) -> np.ndarray:
    """The pixels as a viewer shows them on a page of that colour: uint8 [height, width, 3]. See `with_8_bits`."""
    if image.format == "BMP" and image.mode == "RGBA" and not image.getchannel("A").getbbox():
        image = image.convert("RGB")  # many programs leave the fourth byte at 0, and browsers then ignore it
    return FrameFlattener(orientation, background)(with_8_bits(image, reopen))


class FrameFlattener:
    """`upright_rgb` for a video's 8-bit frames. A background that one frame needs is kept, so that none flickers."""

    def __init__(self, orientation: Image.Transpose | None, background: Colour) -> None:
        self._orientation, self._background = orientation, background

    def __call__(self, frame: Image.Image) -> np.ndarray:
        if not frame.has_transparency_data:
            rgb = to_srgb(frame)
        else:
            mode = "LA" if frame.mode in ("L", "LA") else "RGBA"
            layer = frame if frame.mode == mode else frame.convert(mode)
            colours, alpha = to_srgb(layer), layer.getchannel("A")
            background = self._background or contrasting_background(colours, alpha)
            if background != WHITE:
                self._background = background
            rgb = Image.new("RGB", frame.size, background)
            rgb.paste(colours, mask=alpha)
        return np.array(rgb if self._orientation is None else rgb.transpose(self._orientation))


def encoder_frames(pixels: np.ndarray, plan: Resize) -> "Tensor":
    """From uint8 [height, width, RGB or RGBX] to [frames, 3, height, width]: the resized picture, or its tiles."""
    import torch

    picture, (rows, columns), side = resized(pixels, plan), plan.rows_and_columns, plan.tile
    frames = picture[None]
    if rows:
        frames = np.empty((plan.frames, side, side, 3), np.uint8)
        frames[:-1].reshape(rows, columns, side, -1)[:] = picture.reshape(rows, side, columns, -1).swapaxes(1, 2)
        frames[-1] = resized(picture, Resize((side, side), plan.resample))
    return torch.from_numpy(np.require(frames, requirements="W")).permute(0, 3, 1, 2)  # torch warns if read-only


def resized(pixels: np.ndarray, plan: Resize) -> np.ndarray:
    """From uint8 [height, width, RGB or RGBX] to RGB at the plan's size, with the bits that transformers gives."""
    sizes = [plan.via or plan.size, plan.size]
    if all(pixels.shape == (height, width, 3) for width, height in sizes):
        return pixels
    for size in sizes[1:] if plan.resample == "bicubic" else sizes:
        pixels = resample_in_bands(_bicubic if plan.resample == "bicubic" else _lanczos, pixels, size)
    return _without_padding(pixels)


def resize(pixels: np.ndarray, size: Size) -> "Tensor":
    """From uint8 [height, width, RGB or RGBX] to [1, 3, height, width], with the channels still last in memory."""
    import torch

    return torch.from_numpy(_without_padding(_bicubic(pixels, size))).unsqueeze(0).permute(0, 3, 1, 2)


def _bicubic(pixels: np.ndarray, size: Size) -> np.ndarray:
    import torch

    if pixels.shape[1::-1] == size:
        return pixels
    frame = torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    frame = torch.nn.functional.interpolate(frame, size[::-1], mode="bicubic", antialias=True)
    return frame[0].permute(1, 2, 0).numpy()


def _lanczos(pixels: np.ndarray, size: Size) -> np.ndarray:
    if pixels.shape[1::-1] == size:
        return pixels
    layout = "RGBX" if pixels.shape[2] == 4 else "RGB"
    image = Image.frombuffer(layout, pixels.shape[1::-1], np.ascontiguousarray(pixels), "raw", layout, 0, 1)
    return np.asarray(image.resize(size, Image.Resampling.LANCZOS))


def _without_padding(pixels: np.ndarray) -> np.ndarray:
    """RGBX is copied a channel at a time, which is several times faster than three bytes at a time."""
    return np.stack([pixels[..., channel] for channel in range(3)], -1) if pixels.shape[2] == 4 else pixels
