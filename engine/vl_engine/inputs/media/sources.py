"""Gets the content of a data URL, a local file or an array."""

import binascii
import re
import stat
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np
from PIL import Image

from vl_engine.errors import RequestError
from vl_engine.inputs.media.budget import ByteBudget
from vl_engine.inputs.media.depth import narrowed
from vl_engine.inputs.media.guards import file_within

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_OVERSHOOT = 0.25  # of a range, by which resizing or sharpening may take values beyond it
_CHUNK = 2**20  # characters; decoding holds the GIL, and the event loop gets its turn between chunks


def scheme_of(location: str) -> str:
    """Empty for a path."""
    match = re.match(r"\s*([A-Za-z][A-Za-z0-9+.-]{0,15})(?=://)|\s*(data|file)(?=:)", location[:64], re.IGNORECASE)
    return (match[1] or match[2]).lower() if match else ""


def decode_data_url(url: str, budget: ByteBudget, param: str) -> bytes:
    """The MIME type is ignored. Base64 may be wrapped, unpadded, URL-safe or percent-encoded."""
    start = url.find(",", 0, 1024) + 1
    if not start or "base64" not in url[:start].lower():
        raise RequestError(f"{param} must have the form data:image/jpeg;base64,<the file in base64>.", param)
    chunks, rest, escape = [], b"", b""
    try:
        for offset in range(start, len(url), _CHUNK):
            text, escape = escape + url[offset : offset + _CHUNK].encode("ascii"), b""
            if b"%" in text:
                if (cut := text.find(b"%", -2)) >= 0:
                    text, escape = text[:cut], text[cut:]
                text = unquote_to_bytes(text)
            text = rest + text.translate(_URL_SAFE, b"= \t\r\n")
            whole = len(text) - len(text) % 4
            budget.spend(whole // 4 * 3, param)
            chunks.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            rest = text[whole:]
        chunks.append(binascii.a2b_base64(rest + escape + b"=" * (-len(rest) % 4), strict_mode=True))
    except (binascii.Error, UnicodeEncodeError):
        raise RequestError(f"{param} is not valid base64.", param) from None
    budget.spend(len(chunks[-1]), param)
    return b"".join(chunks)


def listed_frames(url: str, most: int) -> list[str] | None:
    """The frames of vLLM's `data:video/jpeg;base64,FRAME,FRAME,...` as data URLs, of which there may be `most` + 1."""
    if not (header := re.match(r"\s*data:video/(?:jpeg|jpg|png|webp)\b[^,]*,", url[:1024], re.IGNORECASE)):
        return None
    frames: list[str] = []
    start = header.end()
    while start < len(url) and len(frames) <= most:  # `split` would hold the GIL for the whole of it
        end = comma if (comma := url.find(",", start)) >= 0 else len(url)
        frames.append(header[0] + url[start:end])
        start = end + 1
    return frames


def local_file(location: str, folder: Path | None, param: str) -> Path:
    """The regular file that a path or a file URL names. With a `folder`, only under that folder."""
    name = location
    if scheme_of(location) == "file":
        name = unquote(re.sub(r"^file:(//(localhost(?=/))?)?", "", location.strip(), flags=re.IGNORECASE))
    try:
        path = Path(name).expanduser().resolve() if folder is None else file_within(name, folder)
        if path is None:
            raise RequestError(f"{param} lies outside allowed_local_media_path.", param)
        if stat.S_ISREG(path.stat().st_mode):
            path.open("rb").close()
            return path
    except RequestError:
        raise
    except (OSError, ValueError, RuntimeError):
        pass
    raise RequestError(f"{param} is neither a URL nor a file that can be read.", param)


def head(content: bytes | Path, size: int) -> bytes:
    if isinstance(content, bytes):
        return content[:size]
    with content.open("rb") as file:
        return file.read(size)


def read_file(path: Path, budget: ByteBudget, param: str) -> bytes:
    size = path.stat().st_size
    budget.spend(size, param)
    with path.open("rb") as file:
        return file.read(size)


def is_decoded(value: Any) -> bool:
    """Whether it is a PIL image, a NumPy array or a torch tensor."""
    return isinstance(value, Image.Image) or hasattr(value, "ndim")


def frames_of(video: Any) -> list[Any]:
    """A list's or an array's frames. Those of a 16-bit array get one depth, so that a dark frame stays dark."""
    if not isinstance(video, list | tuple) and (array := np.asarray(video)).dtype == np.uint16:
        return list(narrowed(array.reshape(len(array), -1)).reshape(array.shape))
    return list(video)


def image_from_array(value: Any, param: str) -> Image.Image:
    """A NumPy array or a torch tensor of up to 16 bits, or of floats up to 255, with its channels last or first."""
    array = np.asarray(value)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not array.size or array.dtype.kind not in "uif" or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise RequestError(f"{param} must hold pixels, as [height, width, 3] or [3, height, width].", param)
    if array.shape[2:] == (4,) and not array[..., 3].any():  # as in a screen capture, whose fourth byte is padding
        array = array[..., :3]
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    least, most = float(array.min()), float(array.max())
    if array.dtype.kind != "f":
        if array.dtype != np.uint16 and least >= -255 * _OVERSHOOT and most <= 255 * (1 + _OVERSHOOT):
            return Image.fromarray(array.clip(0, 255).astype(np.uint8))
        if least < 0 or most >= 2**16:
            raise RequestError(
                f"{param} must have values from 0 to 255, or to 65535; it has {least:g} to {most:g}.", param
            )
        return Image.fromarray(narrowed(array.astype(np.uint16)))
    is_normalised = 0 < most <= 1 + _OVERSHOOT or least < -_OVERSHOOT * most
    if is_normalised or not most <= 255 * (1 + _OVERSHOOT):  # the second holds for NaN too
        raise RequestError(f"{param} must have values from 0 to 255; it has {least:g} to {most:g}.", param)
    return Image.fromarray(array.round().clip(0, 255).astype(np.uint8))
