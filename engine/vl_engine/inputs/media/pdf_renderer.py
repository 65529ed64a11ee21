"""What a child process imports to open PDFs and draw their pages. It alone loads PDFium and qpdf."""

import bisect
import contextlib
import functools
import io
import logging
import mmap
import os
import signal
import time
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import pikepdf
import pypdfium2
import pypdfium2.raw as pdfium

from vl_engine.inputs.media.pdf_drawing import draw_page
from vl_engine.inputs.media.pdf_fonts import SystemFonts
from vl_engine.inputs.media.pdf_streams import UnreadableError
from vl_engine.inputs.media.pdf_structure import PdfStructure
from vl_engine.inputs.media.pdf_text import read_text_layer
from vl_engine.inputs.media.stored import FileChangedError, StoredFile
from vl_engine.protocol.text_layer import MAX_CHARACTERS

_KEPT_FILES, _KEPT_BYTES = 8, 256 * 2**20
_KEPT_S = 15  # files are closed once no call has come for this long
# PDFium keeps every object that it has read, so a file is opened anew after this many pages or about this much of it.
_PAGES_PER_OPENING, _BYTES_PER_OPENING = 1000, 32 * 2**20
_DAMAGED = "is truncated or damaged, and cannot be read"
_REASONS = {
    pdfium.FPDF_ERR_PASSWORD: "is protected by a password. Send a copy without one",
    pdfium.FPDF_ERR_SECURITY: "is encrypted in a way that cannot be read. Send a copy without encryption",
}

_unsupported: set[int] = set()  # the features that PDFium has reported since a file was last opened


class _OpenPdf:
    """Its public methods are what the parent may call. Pages are counted from 1."""

    def __init__(self, content: bytes | StoredFile) -> None:
        self.bytes_held = len(content) if isinstance(content, bytes) else 0
        self._content, self._size = content, len(content) if isinstance(content, bytes) else content.size
        self._open()

    def page_count(self) -> int:
        return max(len(self._pdf), len(self._structure))

    def page_shapes(self, numbers: list[int], small: float) -> list[tuple[float, float, float] | None]:
        """Each page's width and height in points, after cropping and rotation; None for one that the file lacks.

        The third number is `PdfStructure.detail` if both sides are under `small`, and otherwise 0.
        """
        return [self._page_shape(number, small) for number in numbers]

    def render(self, number: int, width: int, height: int) -> bytearray:
        self._count_page()
        findings = self._structure.check(index := self._index(number))
        with self._page(number, mended=self._structure.needs_mending(index)) as page:
            return draw_page(page, width, height, findings)

    def text_layers(self, numbers: list[int], seconds: float) -> list[str]:
        """Of as many of these pages as it reaches in that CPU time, or as a prompt has use for."""
        texts: list[str] = []
        deadline = time.process_time() + seconds
        for number in numbers:
            self._count_page()
            with self._page(number) as page:
                texts.append(read_text_layer(page))
            if time.process_time() > deadline or sum(map(len, texts)) > MAX_CHARACTERS:
                break
        return texts

    def check_unchanged(self) -> None:
        if isinstance(self._content, StoredFile):
            self._content.check_unchanged()

    def close(self) -> None:
        self._pdf.close()
        self._structure.close()

    @functools.cached_property
    def _missing(self) -> list[int]:
        """The pages that the file counts but lacks."""
        size, stated = pdfium.FS_SIZEF(), range(len(self._pdf) if len(self._pdf) > len(self._structure) else 0)
        return [index + 1 for index in stated if not pdfium.FPDF_GetPageSizeByIndexF(self._pdf, index, size)]

    def _page_shape(self, number: int, small: float) -> tuple[float, float, float] | None:
        if number in self._missing:
            return None
        with self._document(number) as (pdf, index):
            width, height = pdf.get_page_size(index)
        unit = self._structure.user_unit(index := self._index(number))
        return width * unit, height * unit, self._structure.detail(index) if max(width, height) * unit < small else 0

    def _index(self, number: int) -> int:
        """In the structure, which skips the missing pages."""
        if (index := number - 1 - bisect.bisect(self._missing, number)) >= len(self._structure):
            raise UnreadableError(_DAMAGED)
        return index

    @contextlib.contextmanager
    def _document(self, number: int, mended: bool = False) -> Iterator[tuple[pypdfium2.PdfDocument, int]]:
        """One that holds the page, and its index there. PDFium reaches only as many pages as the file says it has."""
        if mended or number > len(self._pdf):
            content = self._structure.copy(self._index(number))  # PDFium reads it for as long as the copy is open
            with _load(content) as copy:
                yield copy, 0
        else:
            yield self._pdf, number - 1

    @contextlib.contextmanager
    def _page(self, number: int, mended: bool = False) -> Iterator[pypdfium2.PdfPage]:
        with self._document(number, mended) as (pdf, index), contextlib.closing(pdf[index]) as page:
            yield page

    def _count_page(self) -> None:
        if self._read >= _PAGES_PER_OPENING or self._read * self._size / self.page_count() > _BYTES_PER_OPENING:
            self.close()
            self._open(self._structure.page_ids)
        self._read += 1

    def _open(self, page_ids: list[tuple[int, int]] | None = None) -> None:
        content, self._read = self._content, 0
        self.check_unchanged()
        _unsupported.clear()
        self._pdf = _load(content)
        if pdfium.FPDF_UNSP_DOC_PORTABLECOLLECTION in _unsupported:  # its one page is a cover
            raise UnreadableError("is a portfolio of other files. Send those files")
        # PDFium makes do with the objects that it finds, and would show the pages past a cut as blank.
        if not pdfium.FPDF_DocumentHasValidCrossReferenceTable(self._pdf) and _ends_among_objects(content):
            raise UnreadableError(_DAMAGED)
        if self._pdf.get_formtype() == pdfium.FORMTYPE_XFA_FULL:  # its one page says "Please wait..."
            raise UnreadableError("is a dynamic XFA form, which only Adobe's programs show. Print it to a PDF")
        self._structure = PdfStructure(io.BytesIO(content) if isinstance(content, bytes) else content.open(), page_ids)
        if self.page_count() < 1:
            raise UnreadableError("has no pages")


def _load(content: bytes | StoredFile) -> pypdfium2.PdfDocument:
    # Not by pypdfium2, which gives a file without pages the error of the last file that failed.
    if isinstance(content, bytes):
        handle = pdfium.FPDF_LoadMemDocument64(content, len(content), None)
    else:
        handle = pdfium.FPDF_LoadDocument(os.fsencode(content.path) + b"\0", None)
    if not handle:
        raise UnreadableError(_REASONS.get(pdfium.FPDF_GetLastError(), _DAMAGED))
    pdf = pypdfium2.PdfDocument(handle)
    # Not `init_forms`, which logs a warning for each static XFA form, though those are drawn right.
    if pdf.get_formtype() not in (pdfium.FORMTYPE_NONE, pdfium.FORMTYPE_XFA_FULL):
        config = pdfium.FPDF_FORMFILLINFO(version=2)
        pdf.formenv = pypdfium2.PdfFormEnv(pdfium.FPDFDOC_InitFormFillEnvironment(pdf, config), config)
    return pdf


def _ends_among_objects(content: bytes | StoredFile) -> bool:
    data: bytes | mmap.mmap
    if isinstance(content, bytes):
        data = content
    else:
        with content.open() as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return data.rfind(b" obj") > max(data.rfind(b"trailer"), data.rfind(b"startxref"))


class _OpenFiles:
    """The files that were used last, so that a file's pages do not each bring it again."""

    def __init__(self) -> None:
        self._files: OrderedDict[bytes, _OpenPdf] = OrderedDict()

    def answer(self, key: bytes, content: bytes | StoredFile | None, method: str, arguments: tuple) -> tuple[str, Any]:
        try:
            if content is not None:
                self._files[key] = _OpenPdf(content)
            elif key not in self._files:
                return "unknown", None
            self._files.move_to_end(key)
            while len(self._files) > 1 and self._is_overfull():
                self._files.popitem(last=False)[1].close()
            result = getattr(self._files[key], method)(*arguments)
            self._files[key].check_unchanged()
        except FileChangedError:
            if key in self._files:
                self._files.pop(key).close()
            # With no content given, the caller's copy of the same bytes may lie elsewhere.
            return ("unknown", None) if content is None else ("refused", FileChangedError.REASON)
        except UnreadableError as error:
            return "refused", str(error)
        except (pypdfium2.PdfiumError, pikepdf.PdfError, pikepdf.PasswordError, RuntimeError, TypeError, ValueError):
            # qpdf raises the last three for an object of the wrong type.
            return "refused", _DAMAGED
        return "done", result

    def close_all(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _is_overfull(self) -> bool:
        return len(self._files) > _KEPT_FILES or sum(file.bytes_held for file in self._files.values()) > _KEPT_BYTES


@functools.cache
def _open_files() -> _OpenFiles:
    """Sets this process up, at its first call."""
    # pikepdf reports the flaws of a caller's file in both ways, which only costs time here.
    warnings.simplefilter("ignore")
    logging.disable()
    SystemFonts().setup()
    reports = pypdfium2.PdfUnspHandler()
    reports.setup(add_default=False)
    reports.handlers["features"] = _unsupported.add
    files = _OpenFiles()
    signal.signal(signal.SIGALRM, lambda *_: files.close_all())
    return files


def answer(key: bytes, content: bytes | StoredFile | None, method: str, arguments: tuple) -> tuple[str, Any]:
    signal.alarm(0)
    try:
        return _open_files().answer(key, content, method, arguments)
    finally:
        signal.alarm(_KEPT_S)
