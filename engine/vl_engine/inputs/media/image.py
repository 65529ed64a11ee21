"""Pictures: the size is read from the header at once, and the pixels are decoded when they are needed."""

import hashlib
import io
import math
import re
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile as PillowFile

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media import jpeg_2000
from vl_engine.inputs.media.colour import ColourCode, is_srgb
from vl_engine.inputs.media.depth import has_deep_colour
from vl_engine.inputs.media.options import CONTRASTING, Colour, Size
from vl_engine.inputs.media.pixels import check_size, encoder_frames, upright_rgb, upright_size
from vl_engine.inputs.media.repair import count_gif_frames, ended_jpegs, repaired
from vl_engine.protocol.request import Resize

if TYPE_CHECKING:
    from torch import Tensor

_EXIF_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A PIL image decodes its file on first use, and the prompts of a batch may share one.
first_use = threading.Lock()

_PNG_BIT_DEPTH_OFFSET = 24  # in the IHDR chunk, which comes first
# A PNG's cICP chunk, and the colr box of an AVIF. Pillow reads neither.
_COLOUR_CODE = re.compile(rb"\0\0\0\x04cICP(.)(.)|\0\0\0\x13colrnclx\0(.)\0(.)", re.DOTALL)
_COLOUR_CODE_WITHIN = 2**18  # bytes; the search holds the GIL
HEADER_READS, DECODING_READS = 50_000, 2_000_000  # a photo takes dozens of the first, and thousands of the second


class _ReadLimitedFile(io.BytesIO):
    """A file that fails after a number of reads.

    Pillow walks a file's markers in Python, so a file of nothing but markers would hold the GIL for a minute.
    """

    def __init__(self, data: bytes, reads: int) -> None:
        super().__init__(data)
        self._reads = reads

    def read(self, size: int | None = -1) -> bytes:
        self._reads -= 1
        if self._reads < 0:
            raise OSError("too many markers")
        return super().read(size)


@dataclass(frozen=True)
class ImageFile:
    """An encoded picture whose header has been read."""

    data: bytes
    size: Size  # upright
    orientation: Image.Transpose | None  # read once, with the size, so that the two cannot disagree
    param: str
    background: Colour = CONTRASTING
    frames: int = 1  # more in an animation
    timeout_s: float = math.inf  # of CPU time, for a format that is decoded in a child process

    def digest(self) -> bytes:
        return self._hash + bytes(self.background)

    @cached_property
    def _hash(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    def pixels(self) -> np.ndarray:
        pixels = self._decode(self.data)
        if pixels is None and self.data.startswith(b"\xff\xd8"):
            attempts = map(self._decode, ended_jpegs(self.data))
            pixels = next(attempts, None)
            if pixels is not None and any(other is None or not np.array_equal(pixels, other) for other in attempts):
                pixels = None
        if pixels is None or pixels.shape[1::-1] != self.size:
            raise damaged(self.param)
        return pixels

    def _decode(self, data: bytes) -> np.ndarray | None:
        if data.startswith(jpeg_2000.SIGNATURES):
            decoded = jpeg_2000.decode(data, self.size[0] * self.size[1], self.timeout_s, self.param)
            return None if decoded is None else upright_rgb(decoded, self.orientation, self.background)
        try:
            image = _open(data, DECODING_READS)
            # A JPEG that ends in its header has no tile, and would be "decoded" in place as black.
            is_plain_jpeg = image.format in ("JPEG", "MPO") and image.mode == "RGB" and image.tile and is_srgb(image)
            if is_plain_jpeg and self.orientation is None:
                return _decode_in_place(image)
            if image.format == "PNG":
                _rescale_colour_key(image, data)
            return upright_rgb(image, self.orientation, self.background, lambda: _open(data, DECODING_READS))
        except Exception:  # each of Pillow's decoders has errors of its own
            return None


@dataclass(frozen=True)
class AnimationFrame:
    """One frame of an animation, as a picture. Each frame is painted over those before it, so they are decoded too."""

    file: ImageFile
    number: int  # from 1
    timeout_s: float  # of CPU time

    @property
    def size(self) -> Size:
        return self.file.size

    def digest(self) -> bytes:
        return b"frame%d " % self.number + self.file.digest()

    def pixels(self) -> np.ndarray:
        file, deadline = self.file, time.thread_time() + self.timeout_s
        for frame in animation_frames(file.data, self.number, file.param):  # noqa: B007
            if time.thread_time() > deadline:
                raise RequestError(
                    f"Frame {self.number} of {file.param} was not decoded in {self.timeout_s:g} seconds "
                    "(page_timeout_s).",
                    file.param,
                )
        return upright_rgb(frame, file.orientation, file.background)


@dataclass(frozen=True)
class Bitmap:
    """A picture that a Python caller had decoded already."""

    rgb: np.ndarray  # uint8 [height, width, 3]

    @property
    def size(self) -> Size:
        return self.rgb.shape[1], self.rgb.shape[0]

    def digest(self) -> bytes:
        # No file's digest has this length.
        return struct.pack("<2q", *self.size) + hashlib.sha256(self.rgb.data).digest()

    def pixels(self) -> np.ndarray:
        return np.require(self.rgb, requirements="W")  # torch warns of a read-only array


Picture = ImageFile | AnimationFrame | Bitmap


@dataclass(frozen=True)
class ResizedImage:
    """The pixel source of an image."""

    picture: Picture
    resize: Resize

    def load(self) -> "Tensor":
        return encoder_frames(self.picture.pixels(), self.resize)


def with_content(image: ResizedImage, data: bytes) -> ResizedImage:
    """The same source, of an `ImageFile` that has these bytes."""
    assert isinstance(image.picture, ImageFile)
    return replace(image, picture=replace(image.picture, data=data))


def read_image_file(data: bytes, settings: InputSettings, param: str, background: Colour = CONTRASTING) -> ImageFile:
    """Checks a file against the limits, and decodes no pixel."""
    data = repaired(data)
    with open_errors(settings, param, param, "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC or JPEG 2000"):
        image = _open(data, HEADER_READS)
    check_picture(image, settings, param, param)
    orientation, frames = _orientation(image), _count_frames(image, data, param)
    size = upright_size(image.size, orientation)
    return ImageFile(data, size, orientation, param, background, frames, settings.page_timeout_s)


def read_picture(
    content: bytes | Image.Image, settings: InputSettings, param: str, background: Colour = CONTRASTING
) -> ImageFile | Bitmap:
    """`read_image_file`, or the picture that a PIL image is on."""
    if isinstance(content, bytes):
        return read_image_file(content, settings, param, background)
    image = content
    check_picture(image, settings, param, param)
    try:
        with first_use:
            if data := _file_that_pillow_would_misread(image):
                return read_image_file(data, settings, param, background)
            orientation = _orientation(image)
            image.load()
        return Bitmap(upright_rgb(image, orientation, background))
    except RequestError:
        raise
    except (AssertionError, AttributeError):  # how Pillow meets a file that has been closed
        raise RequestError(f"{param} was closed before it was read. Give its path, or load it first.", param) from None
    except (OSError, ValueError, SyntaxError):
        raise damaged(param) from None


def animation_frames(data: bytes, count: int, param: str) -> Iterator[Image.Image]:
    """The first frames of a `repaired` file, decoded. Each is valid until the next."""
    try:
        image = _open(data, DECODING_READS)
        for number in range(count):
            image.seek(_first_frame(image) + number)
            image.load()
            yield image
    except Exception:  # each of Pillow's decoders has errors of its own
        raise damaged(param) from None


def _count_frames(image: PillowFile, data: bytes, param: str) -> int:
    """The further pictures of a JPEG or a HEIC file are depth maps, bursts and the like, which viewers do not show."""
    if image.format in ("PNG", "WEBP", "AVIF"):
        return image.n_frames - _first_frame(image)  # type: ignore[attr-defined]
    try:
        return count_gif_frames(data) if image.format == "GIF" else 1
    except ValueError:
        raise damaged(param) from None


def _first_frame(image: Image.Image) -> int:
    """An animated PNG may begin with a still, for programs that cannot play it."""
    return int(getattr(image, "default_image", False))


def _file_that_pillow_would_misread(image: Image.Image) -> bytes | None:
    """Of a caller's image that is still as it was opened: Pillow drops low bytes, and some colour spaces."""
    if not isinstance(image, PillowFile) or not image.tile or not image.fp or getattr(image, "is_animated", False):
        return None
    if image.format not in ("AVIF", "JPEG2000") and not has_deep_colour(image):
        return None
    image.fp.seek(0)
    return image.fp.read()


@contextmanager
def open_errors(settings: InputSettings, param: str, subject: str, formats: str) -> Iterator[None]:
    """Turns whatever Pillow raises over a header into a RequestError. `subject` names the picture in it."""
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        limit = min(settings.max_image_pixels, 2 * (Image.MAX_IMAGE_PIXELS or 0))
        raise RequestError(f"{subject} has over {limit} pixels (max_image_pixels). Scale it down.", param) from None
    except Exception:
        raise RequestError(f"{subject} is not a readable {formats} image.", param) from None


def check_picture(image: Image.Image, settings: InputSettings, param: str, subject: str) -> None:
    check_size(image.size, settings, param, subject)
    if image.mode in ("I", "F"):
        raise RequestError(
            f"{subject} has signed or 32-bit samples, of no fixed range. Save it with 8 or 16 bits.", param
        )


def _open(data: bytes, reads: int) -> PillowFile:
    formats = ["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "JPEG2000"]
    if data[4:8] == b"ftyp":
        box = data[: min(int.from_bytes(data[:4]), 256)]
        if b"avif" not in box and b"avis" not in box:
            from pillow_heif import HeifImageFile

            return HeifImageFile(io.BytesIO(data))
        formats = ["AVIF"]
    image = Image.open(_ReadLimitedFile(data, reads), formats=formats)
    if image.format in ("PNG", "AVIF"):
        header_end = data.find(b"IDAT" if image.format == "PNG" else b"mdat")
        if found := _COLOUR_CODE.search(data, 0, min(header_end, _COLOUR_CODE_WITHIN)):
            image.info["colour_code"] = ColourCode(*b"".join(filter(None, found.groups())))
    return image


def _orientation(image: Image.Image) -> Image.Transpose | None:
    if image.format == "TIFF":  # Pillow applies its orientation itself
        return None
    try:
        # The PNG class would decode the whole picture, in search of a tag that viewers ignore after the pixels.
        return _EXIF_ORIENTATIONS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose metadata is damaged as it is stored
        return None


def _decode_in_place(image: Image.Image) -> np.ndarray:
    """Decodes a JPEG straight into an array of Pillow's own layout, which has four bytes a pixel.

    Setting `Image.im` is not a documented interface. The documented ones copy the picture three times, which makes
    decoding and resizing a 12-megapixel photo about 30% slower.
    """
    pixels = np.zeros((image.height, image.width, 4), np.uint8)
    image.im = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1).im
    image.load()
    return pixels


def _rescale_colour_key(image: Image.Image, png: bytes) -> None:
    """Pillow brings a PNG's samples to 8 bits, and leaves its transparent colour at the file's depth."""
    depth = png[_PNG_BIT_DEPTH_OFFSET]
    if (key := image.info.get("transparency")) is not None and image.mode == "L" and depth in (2, 4):
        image.info["transparency"] = key * 255 // (2**depth - 1)


def damaged(param: str) -> RequestError:
    return RequestError(f"{param} is truncated or damaged, and cannot be decoded.", param)
