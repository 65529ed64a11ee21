"""A JPEG of a picture, a page or a frame as the model will see it, for a browser that cannot show the file itself."""

import asyncio
import base64
import io
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from vl_engine.errors import RequestError
from vl_engine.inputs.children import ChildCrashError
from vl_engine.inputs.isolation import run_isolated
from vl_engine.inputs.media import sources
from vl_engine.inputs.media.budget import ByteBudget
from vl_engine.inputs.media.documents import HEAD_BYTES, chosen_pages, file_kind, open_document
from vl_engine.inputs.media.image import AnimationFrame, read_image_file
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.inputs.media.options import Size
from vl_engine.inputs.media.video import first_frame

_SIDE, _DPI = 1600, 300  # enough to read a page by
_SECONDS, _MEMORY = 10, 2**30  # enough for a photo of 50 megapixels
_VIDEO_SIGNATURE = re.compile(rb"....(?:ftyp|moov|mdat|wide|free)|\x1aE\xdf\xa3|RIFF....AVI ", re.DOTALL)

# One at a time and in a child process, since nothing else in an ingress decodes pixels.
_worker = ThreadPoolExecutor(1, "vl-preview")


class Preview(NamedTuple):
    url: str | None  # a data URL. None: it is too large to draw, or is a damaged first page of several
    kind: Literal["image", "document", "animation", "video"]  # an animation is a video, unless video is off
    page_count: int = 1
    seconds: float | None = None


async def draw_preview(url: str, page: int, loader: MediaLoader, param: str) -> Preview:
    """Of a file in a data URL. An ordinary image or a video has one page, and an animation one for each frame."""
    run = partial(asyncio.get_running_loop().run_in_executor, _worker)
    found = await run(_draw_unless_video, url, page, loader, param)
    if isinstance(found, Preview):
        return found
    chosen_pages(str(page), 1, param)
    options = loader.defaults.video
    sampling = await loader.videos.sample(found, os.urandom(16), options, param)
    frame = partial(first_frame, found, sampling, options.background, param)
    return Preview(await run(_isolated, frame, sampling.size), "video", seconds=sampling.seconds)


def _draw_unless_video(url: str, page: int, loader: MediaLoader, param: str) -> Preview | bytes:
    """A video's content is returned as it is."""
    if sources.scheme_of(url) != "data":
        raise RequestError(f"{param} must be a data URL.", param)
    settings, background = loader.settings, loader.defaults.image.background
    data = sources.decode_data_url(url, ByteBudget(settings.max_media_bytes), param)
    kind, takes_video = file_kind(data[:HEAD_BYTES]), loader.limits["video"] > 0
    if not kind and _VIDEO_SIGNATURE.match(data):
        if not takes_video:
            raise RequestError(f"{param} is a video, and this model takes none. Send a picture of a frame.", param)
        return data
    if not kind:
        kinds = "a picture, a PDF or a video" if takes_video else "a picture or a PDF"
        raise RequestError(f"{param} is not {kinds} that can be read. Save a document as a PDF first.", param)
    if kind == "image":
        file = read_image_file(data, settings, param, background)
        if file.frames > 1 and takes_video:
            return data
        chosen_pages(str(page), file.frames, param)
        picture = AnimationFrame(file, page, settings.page_timeout_s) if file.frames > 1 else file
        return Preview(_isolated(picture.pixels, file.size), "animation" if file.frames > 1 else "image", file.frames)
    document = open_document(data, settings, param, salt=os.urandom(16))  # so its speed tells nothing of others' files
    chosen_pages(str(page), document.page_count, param)
    try:
        [size] = document.page_sizes([page], _DPI, param)
        pixels = partial(document.pixels, page, _fitted(size), background, param)
        # A PDF is drawn in a child process anyway.
        drawn = (_shrink if document.kind == "pdf" else _isolated)(pixels, size)
    except RequestError:
        if page > 1 or document.page_count == 1:
            raise
        drawn = None  # the caller still needs the count, to choose other pages
    return Preview(drawn, "document", document.page_count)


def _isolated(pixels: Callable[[], np.ndarray], size: Size) -> str | None:
    try:
        return run_isolated(f"{__name__}:_shrink", pixels, size, seconds=_SECONDS, memory=_MEMORY)
    except (TimeoutError, ChildCrashError):
        return None


def _shrink(decode: Callable[[], np.ndarray], size: Size) -> str:
    pixels, file = decode(), io.BytesIO()
    mode = "RGBX" if pixels.shape[2] == 4 else "RGB"
    image = Image.frombuffer(mode, (pixels.shape[1], pixels.shape[0]), pixels, "raw", mode, 0, 1)
    image.resize(_fitted(size), reducing_gap=2).convert("RGB").save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _fitted(size: Size) -> Size:
    scale = min(_SIDE / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
