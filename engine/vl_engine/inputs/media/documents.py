"""Files that have pages: a file is hashed and opened once, and each of its pages is an image."""

import dataclasses
import hashlib
import re
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from vl_engine.config.input_settings import InputSettings
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media import jpeg_2000, sources, tiff
from vl_engine.inputs.media.budget import ByteBudget
from vl_engine.inputs.media.image import read_picture
from vl_engine.inputs.media.options import Colour, MediaOptions, Size
from vl_engine.inputs.media.pdf import Pdf
from vl_engine.inputs.media.pixels import check_shape, encoder_frames, resized
from vl_engine.inputs.media.stored import FileChangedError, StoredFile
from vl_engine.protocol.request import Media, Resize

if TYPE_CHECKING:
    from torch import Tensor

FileKind = Literal["pdf", "tiff", "image"]

HEAD_BYTES = 2048  # viewers look for a PDF's signature in its first 1,024 bytes
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM.{12}[\x0c-\x7c]\0\0\0|....ftyp(?:avi[fs]|he[iv][cmsx]|m[is]f1)",
    re.DOTALL,
)


def file_kind(head: bytes) -> FileKind | None:
    """From a file's first `HEAD_BYTES`."""
    if head.startswith(tiff.SIGNATURES):
        return "tiff"
    if _IMAGE_SIGNATURE.match(head) or head.startswith(jpeg_2000.SIGNATURES):
        return "image"
    return "pdf" if b"%PDF-" in head[: 1024 + len(b"%PDF-")] else None


@dataclass(frozen=True)
class Document:
    """An opened file, which may stand for it in any number of prompts. An ordinary image is one with a single page."""

    file: Pdf | tiff.Tiff | bytes = field(repr=False)
    digest: bytes
    page_count: int
    settings: InputSettings = field(repr=False)

    @property
    def kind(self) -> FileKind:
        return "pdf" if isinstance(self.file, Pdf) else "tiff" if isinstance(self.file, tiff.Tiff) else "image"

    def page_sizes(self, numbers: Sequence[int], dpi: float | None, param: str) -> list[Size]:
        """In pixels, as a viewer shows them. It draws nothing, and refuses a page that is past a limit."""
        assert not isinstance(self.file, bytes)
        if isinstance(self.file, tiff.Tiff):
            return self.file.page_sizes(numbers, self.settings, param)
        sizes = self.file.page_sizes(numbers, dpi, param)
        for number, size in zip(numbers, sizes, strict=True):  # of any area, since it is never drawn at that size
            check_shape(size, self.settings, param, f"Page {number} of {param}")
        return sizes

    def text_layers(self, numbers: Sequence[int]) -> list[str]:
        """For drafts alone, so an engine that makes none reads none."""
        drafts = not isinstance(self.settings, EngineSettings) or self.settings.enable_speculation
        return self.file.text_layers(numbers) if drafts and isinstance(self.file, Pdf) else [""] * len(numbers)

    def pixels(
        self, number: int, size: Size, background: Colour, param: str, wanted: Callable[[], bool] = lambda: True
    ) -> np.ndarray:
        """uint8 [height, width, 3]. A PDF's page is drawn at `size`, and a TIFF's has yet to be resized."""
        assert not isinstance(self.file, bytes)
        if isinstance(self.file, Pdf):
            return self.file.render(number, size, param, wanted)
        return self.file.pixels(number, background, param)

    def page_resize(self, original: Size, options: MediaOptions) -> Resize:
        resize = options.image_resize(original)
        return resize.direct() if isinstance(self.file, Pdf) else resize

    def _pages_digest(self, background: Colour) -> bytes:
        """Of all that decides a page's pixels, but its number and size."""
        return b"page" + self.digest + bytes(background if self.kind == "tiff" else ())

    def travel_key(self, background: Colour, salt: bytes) -> bytes:
        """Equal for documents of which either may draw the other's pages. A copy on disk may be removed at any time."""
        assert not isinstance(self.file, bytes)
        place = repr(self.file.content) if isinstance(self.file.content, StoredFile) else ""
        return hashlib.sha256(repr((salt, self._pages_digest(background), place)).encode()).digest()

    def page_digest(self, number: int, background: Colour) -> bytes:
        return self._pages_digest(background) + struct.pack("<q", number)


def open_document(content: bytes | Path, settings: InputSettings, param: str, salt: bytes = b"") -> Document:
    """Hashes a file and counts its pages. A PDF or a TIFF that is given by its path stays on disk.

    Files with different salts are never taken for one another, even by the renderers' caches.
    """
    try:
        held = content if isinstance(content, bytes) else StoredFile.at(content)
        if isinstance(held, bytes):
            kind, digest = file_kind(held[:HEAD_BYTES]), hashlib.sha256(held)
        else:
            with held.open() as stream:
                kind = file_kind(stream.read(HEAD_BYTES))
                stream.seek(0)
                digest = hashlib.file_digest(stream, "sha256") if kind else hashlib.sha256()
            if kind == "image":
                held = sources.read_file(held.path, ByteBudget(settings.max_media_bytes), param)
    except (OSError, FileChangedError):
        raise RequestError(f"{param} is not a file that can be read.", param) from None
    digest.update(salt)
    most = settings.max_document_pages
    file: Pdf | tiff.Tiff | bytes
    if kind == "pdf":
        file = Pdf(held, digest.digest(), settings.page_timeout_s, settings.max_page_memory_bytes)
        count = file.count_pages(param)
    elif kind == "tiff":
        file = tiff.Tiff.open(held, most, param)
        count = len(file.directories)
    elif kind and isinstance(held, bytes):
        file, count = held, 1
    else:
        raise not_a_document(param)
    if count > most:
        raise RequestError(f"{param} has over {most} pages (max_document_pages). Split it.", param)
    return Document(file, digest.digest(), count, settings)


def not_a_document(param: str) -> RequestError:
    return RequestError(
        f"{param} is neither a PDF, a TIFF nor an image. Convert a document to PDF, and send text as text.", param
    )


def chosen_pages(pages: str | None, count: int, param: str) -> list[range]:
    """The runs of pages that a parsed `pages` option names, in its order. The file must have them all."""
    runs = _runs(pages, count)
    if beyond := [max(run.start, run.stop - 1) for run in runs if not run or run[-1] > count]:
        raise RequestError(f"{param} has {count} page(s), but pages asks for page {beyond[0]}.", param)
    return runs


def pages_within(pages: str | None, count: int) -> list[int]:
    """Those of the pages named that a file has, each once and in the file's order."""
    return sorted({number for run in _runs(pages, count) for number in range(run.start, min(run.stop, count + 1))})


def _runs(pages: str | None, count: int) -> list[range]:
    bounds = (run.split("-") for run in (pages or "1-").split(","))
    return [range(int(ends[0]), int(ends[-1] or count) + 1) for ends in bounds]


@dataclass(frozen=True)
class DocumentPage:
    """The pixel source of a page. It holds the whole file, so one of them serves for all the file's pages."""

    document: Document
    number: int
    resize: Resize
    background: Colour
    param: str

    def for_page(self, media: Media) -> Self:
        assert media.resize
        return dataclasses.replace(self, number=media.page or 1, resize=media.resize)

    def load(self) -> "Tensor":
        return self._load(lambda: True)

    def load_while(self, wanted: Callable[[], bool]) -> "Tensor | None":
        try:
            return self._load(wanted)
        except CancelledError:
            return None

    def _load(self, wanted: Callable[[], bool]) -> "Tensor":
        pixels = self.document.pixels(self.number, self.resize.size, self.background, self.param, wanted)
        return encoder_frames(pixels, self.resize)


@dataclass(frozen=True)
class RenderedPage:
    """A page at the model's size. As an image of a prompt it gives the same answer and regions as its file would."""

    pixels: np.ndarray = field(repr=False)  # uint8 [height, width, 3]
    resize: Resize  # that made the pixels
    original_size: Size
    digest: bytes
    page: int | None = None  # None for an ordinary image
    page_count: int | None = None
    text_layer: str = field(default="", repr=False)

    def load(self) -> "Tensor":
        return encoder_frames(self.pixels, self.resize.direct())


def render_page(document: Document, number: int, options: MediaOptions, param: str) -> RenderedPage:
    """Does here what an engine would do on a cache miss. A PDF needs no torch."""
    file, background = document.file, options.background
    chosen_pages(str(number), document.page_count, param)
    if isinstance(file, bytes):
        picture = read_picture(file, document.settings, param, background)
        resize = options.image_resize(picture.size)
        return RenderedPage(resized(picture.pixels(), resize), resize, picture.size, picture.digest())
    [original] = document.page_sizes([number], options.dpi, param)
    resize = document.page_resize(original, options)
    pixels = resized(document.pixels(number, resize.size, background, param), resize)
    digest, [text_layer] = document.page_digest(number, background), document.text_layers([number])
    return RenderedPage(pixels, resize, original, digest, number, document.page_count, text_layer)
