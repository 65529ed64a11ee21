"""Still pictures: the size is read from the header at once, and the pixels are decoded when they are needed."""

import hashlib
import io
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile as PillowFile

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media.options import WHITE, Colour, Size
from vl_engine.inputs.media.pixels import check_size, encoder_frames, upright_rgb, upright_size
from vl_engine.inputs.media.repair import ended_jpegs, repaired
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
    background: Colour = WHITE

    def digest(self) -> bytes:
        digest = hashlib.sha256(self.data).digest()
        return digest if self.background == WHITE else digest + bytes(self.background)

    def pixels(self) -> np.ndarray:
        pixels = self._decode(self.data)
        if pixels is None and self.data.startswith(b"\xff\xd8"):
            attempts = map(self._decode, ended_jpegs(self.data))
            pixels = next(attempts, None)
            if pixels is not None and any(other is None or not np.array_equal(pixels, other) for other in attempts):
                pixels = None
        if pixels is None or pixels.shape[1::-1] != self.size:
            raise _damaged(self.param)
        return pixels

    def _decode(self, data: bytes) -> np.ndarray | None:
        try:
            image = _open(data, DECODING_READS)
            # A JPEG that ends in its header has no tile, and would be "decoded" in place as black.
            if image.format in ("JPEG", "MPO") and image.mode == "RGB" and self.orientation is None and image.tile:
                return _decode_in_place(image)
            if image.format == "PNG":
                _rescale_colour_key(image, data)
            return upright_rgb(image, self.orientation, self.background)
        except Exception:  # each of Pillow's decoders has errors of its own
            return None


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


Picture = ImageFile | Bitmap


@dataclass(frozen=True)
class ResizedImage:
    """The pixel source of an image."""

    picture: Picture
    resize: Resize

    def load(self) -> "Tensor":
        return encoder_frames(self.picture.pixels(), self.resize)


def read_picture(
    content: bytes | Image.Image, settings: InputSettings, param: str, background: Colour = WHITE
) -> Picture:
    """Checks a picture against the limits. Of a file it reads the header alone."""
    content = repaired(content) if isinstance(content, bytes) else content
    with open_errors(settings, param, param, "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC"):
        image = _open(content, HEADER_READS) if isinstance(content, bytes) else content
    check_picture(image, settings, param, param)
    if isinstance(content, bytes):
        orientation = _orientation(image)
        return ImageFile(content, upright_size(image.size, orientation), orientation, param, background)
    try:
        with first_use:
            orientation = _orientation(image)
            image.load()
        return Bitmap(upright_rgb(image, orientation, background))
    except (AssertionError, AttributeError):  # how Pillow meets a file that has been closed
        raise RequestError(f"{param} was closed before it was read. Give its path, or load it first.", param) from None
    except (OSError, ValueError, SyntaxError):
        raise _damaged(param) from None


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
    formats = ["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF"]
    if data[4:8] == b"ftyp":
        box = data[: min(int.from_bytes(data[:4]), 256)]
        if b"avif" not in box and b"avis" not in box:
            from pillow_heif import HeifImageFile

            return HeifImageFile(io.BytesIO(data))
        formats = ["AVIF"]
    return Image.open(_ReadLimitedFile(data, reads), formats=formats)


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
    if (key := image.info.get("transparency")) is not None:
        depth = png[_PNG_BIT_DEPTH_OFFSET]
        if image.mode == "RGB" and depth == 16:
            image.info["transparency"] = tuple(sample >> 8 for sample in key)
        elif image.mode == "L" and depth in (2, 4):
            image.info["transparency"] = key * 255 // (2**depth - 1)


def _damaged(param: str) -> RequestError:
    return RequestError(f"{param} is truncated or damaged, and cannot be decoded.", param)
