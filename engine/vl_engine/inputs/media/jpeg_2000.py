"""Decodes JPEG 2000 in a child process. A scan takes seconds, for which Pillow would hold the engine's GIL."""

import io
import re

from PIL import Image

from vl_engine.errors import RequestError
from vl_engine.inputs.children import ChildCrashError
from vl_engine.inputs.isolation import run_isolated

SIGNATURES = (b"\0\0\0\x0cjP  \r\n\x87\n", b"\xff\x4f\xff\x51")  # of a JP2 file, and of a bare codestream
_PROFILE_BOX = re.compile(rb"(.{4})colr[\x02\x03]..", re.DOTALL)  # its length; the ICC profile follows
_HEADER_BYTES = 2**16
_BYTES_A_PIXEL, _BASE_BYTES = 48, 256 * 2**20  # the decoder holds each sample as 32 bits, twice over


def decode(data: bytes, pixels: int, timeout_s: float, param: str) -> Image.Image | None:
    """None if the file is damaged."""
    memory = _BASE_BYTES + 3 * len(data) + _BYTES_A_PIXEL * pixels
    try:
        return run_isolated(f"{__name__}:decode_here", data, seconds=timeout_s, memory=memory)
    except ChildCrashError:
        return None
    except TimeoutError:
        raise RequestError(f"{param} was not decoded in {timeout_s:g} seconds (page_timeout_s).", param) from None


def decode_here(data: bytes) -> Image.Image | None:
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG2000"]).copy()
    except (OSError, ValueError, SyntaxError):
        return None
    if box := _PROFILE_BOX.search(data, 0, min(max(data.find(b"jp2c"), 0), _HEADER_BYTES)):  # Pillow skips it
        image.info["icc_profile"] = data[box.end() : box.start() + int.from_bytes(box[1])]
    return image
