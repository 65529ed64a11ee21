"""TIFFs of several pages. Each page is opened as if it were the first, so the last costs no more than that."""

import contextlib
import io
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media.image import DECODING_READS, HEADER_READS, check_picture, first_use, open_errors
from vl_engine.inputs.media.options import Colour, Size
from vl_engine.inputs.media.pixels import upright_rgb, with_square_pixels
from vl_engine.inputs.media.stored import FileChangedError, StoredFile

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NEW_SUBFILE_TYPE, _WIDTH = 254, 256  # tags
_SMALLER_COPY, _MASK = 0b001, 0b100  # bits of the first
_SHORT = 3  # a tag's type
_FEW_PAGES = 16  # enough to get past the smaller copies of a first page
_DIRECTORIES_PER_PAGE = 2  # on average, at the limit on pages


class _Layout(NamedTuple):
    """How a file's header and directories are packed."""

    order: str
    offset: struct.Struct
    entry_count: struct.Struct  # of a directory

    @classmethod
    def of(cls, header: bytes) -> Self:
        order, is_big = "<" if header.startswith(b"II") else ">", b"+" in header[2:4]
        return cls(order, struct.Struct(order + "IQ"[is_big]), struct.Struct(order + "HQ"[is_big]))


def find_pages(file: BinaryIO, most: int) -> tuple[list[int], bool]:
    """Where each page's directory lies, and whether the list came to its proper end. `most` bounds the search."""
    order, offset, count = _Layout.of(file.read(4))
    entry_bytes = 4 + 2 * offset.size

    def read(position: int, packing: struct.Struct) -> int:
        file.seek(position)
        return packing.unpack(file.read(packing.size))[0]

    short, long = struct.Struct(order + "H"), struct.Struct(order + "I")
    found: dict[int, tuple[int, int]] = {}  # each directory's flags and width
    ended = False
    with contextlib.suppress(struct.error, OverflowError, OSError, ValueError):
        directory = read(offset.size, offset)
        while len(found) <= _DIRECTORIES_PER_PAGE * most:
            if ended := not directory or directory in found:  # viewers end a list where it leads back into itself
                break
            first, entries = directory + count.size, read(directory, count)
            tags = {  # entries are sorted by tag, and only one other can come before the width
                read(entry, short): read(entry + 4 + offset.size, short if read(entry + 2, short) == _SHORT else long)
                for entry in range(first, first + min(entries, 3) * entry_bytes, entry_bytes)
            }
            found[directory] = tags.get(_NEW_SUBFILE_TYPE, 0), tags.get(_WIDTH, 0)
            directory = read(first + entries * entry_bytes, offset)
    # Some scanners mark every page as a smaller copy, so the mark alone does not make a thumbnail.
    full = max((width for flags, width in found.values() if not flags & (_SMALLER_COPY | _MASK)), default=0)
    pages = [
        directory
        for directory, (flags, width) in found.items()
        if not (flags & _MASK and full) and not (flags & _SMALLER_COPY and width < full)
    ]
    return pages, ended


def has_several_pages(content: bytes | Path) -> bool:
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        is_tiff = file.read(4) in SIGNATURES
        file.seek(0)
        return is_tiff and len(find_pages(file, _FEW_PAGES)[0]) > 1


def current_page(image: TiffImageFile, most: int) -> tuple[int, int]:
    """The number of the page that a caller's image shows, and the count of pages.

    `n_frames` would seek, and so undo what the caller has drawn. `_fp` is the file, which Pillow keeps for seeking.
    """
    with first_use, contextlib.suppress(ValueError):  # the file has been closed, or the image shows a thumbnail
        image._fp.seek(0)
        pages, _ = find_pages(image._fp, most)  # type: ignore[arg-type]
        return pages.index(image.tag_v2.offset) + 1, len(pages)
    return 1, 1


class _PageView:
    """The file, with a header that points at one page. Pillow's own `seek` reads every page before it."""

    def __init__(self, file: BinaryIO, directory: int) -> None:
        self._file, self._reads = file, HEADER_READS
        start = file.read(8)
        offset = _Layout.of(start).offset
        self._header = start[: offset.size] + offset.pack(directory)

    def read(self, size: int = -1) -> bytes:
        self._reads -= 1
        if self._reads < 0:
            raise OSError("too many tags")
        patch = self._header[self._file.tell() :]
        data = self._file.read(size)
        return patch[: len(data)] + data[len(patch) :] if patch else data

    def allow_reads(self, reads: int) -> None:
        self._reads = reads

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)


@dataclass(frozen=True)
class Tiff:
    content: bytes | StoredFile = field(repr=False)
    directories: tuple[int, ...] = field(repr=False)  # one for each page

    @classmethod
    def open(cls, content: bytes | StoredFile, most: int, param: str) -> Self:
        """A file with over `most` pages may be given only some, but always more than that."""
        with _reading(content, param) as file:
            directories, ended = find_pages(file, most)
        if not directories or not (ended or len(directories) > most):
            raise RequestError(f"{param} is truncated or damaged: its list of pages breaks off.", param)
        return cls(content, tuple(directories))

    def page_sizes(self, numbers: Sequence[int], settings: InputSettings, param: str) -> list[Size]:
        sizes = []
        for number in numbers:
            subject = f"Page {number} of {param}"
            with _reading(self.content, param) as file, open_errors(settings, param, subject, "TIFF"):
                image = Image.open(_PageView(file, self.directories[number - 1]), formats=["TIFF"])  # type: ignore[arg-type]
                check_picture(image, settings, param, subject)
                sizes.append(_with_square_pixels(image))
        return sizes

    def pixels(self, number: int, background: Colour, param: str) -> np.ndarray:
        """uint8 [height, width, 3], upright and at the size that the file stores."""

        def open_page() -> Image.Image:
            file.seek(0)
            view = _PageView(file, self.directories[number - 1])
            image = Image.open(view, formats=["TIFF"])  # type: ignore[arg-type]
            view.allow_reads(DECODING_READS)
            return image

        with _reading(self.content, param) as file:
            try:
                return upright_rgb(open_page(), None, background, open_page)
            except Exception:  # each of Pillow's decoders has errors of its own
                message = f"Page {number} of {param} is truncated or damaged, and cannot be decoded."
                raise RequestError(message, param) from None


def _with_square_pixels(image: Image.Image) -> Size:
    """A fax has half as many rows as columns in an inch, and viewers stretch it."""
    tags = image.getexif()
    try:
        aspect = float(tags[ExifTags.Base.YResolution]) / float(tags[ExifTags.Base.XResolution])
        is_turned = tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)  # the size is upright already
        return with_square_pixels(image.size, 1 / aspect if is_turned else aspect)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return image.size


@contextlib.contextmanager
def _reading(content: bytes | StoredFile, param: str) -> Iterator[BinaryIO]:
    if isinstance(content, bytes):
        yield io.BytesIO(content)
        return
    try:
        with content.open() as file:
            yield file
        content.check_unchanged()
    except FileChangedError as error:
        raise RequestError(f"{param} {error.REASON}.", param) from None
