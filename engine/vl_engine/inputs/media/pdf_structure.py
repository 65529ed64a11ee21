"""Reads a PDF's objects with qpdf, for what PDFium does not tell, and mends the pages that it would draw wrongly."""

import io
from decimal import Decimal
from typing import BinaryIO

import pikepdf
from pikepdf import Array, Dictionary, Name, Object, Stream, String

from vl_engine.inputs.media.pdf_streams import StreamChecker, entry, listed, values

_DETAILED_BYTES = 2000  # of a page's content: more may be letters that are drawn as outlines
_MOST_PARENTS = 32
_LINE_POINTS = {"/Line": "/L", "/PolyLine": "/Vertices", "/Polygon": "/Vertices"}
_COLOUR_OPERATORS = {1: "G", 3: "RG", 4: "K"}


class PdfStructure:
    """Pages are counted from 0. Its methods may raise `pikepdf.PdfError`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._pdf = file, pikepdf.open(file)
        self._pages = [page.obj for page in self._pdf.pages]  # whatever /Count says
        self._checker = StreamChecker(self._pdf)

    def __len__(self) -> int:
        return len(self._pages)

    def close(self) -> None:
        self._pdf.close()
        self._file.close()

    def user_unit(self, index: int) -> float:
        """The points in one of the page's own units."""
        unit = self._pages[index].get("/UserUnit")
        return float(unit) if isinstance(unit, int | Decimal) and unit > 0 else 1.0

    def detail(self, index: int) -> float:
        """The longest side of its pictures, in pixels. It is infinite for text and drawings, which have no pixels."""
        page = self._pages[index]
        resources = page.get("/Resources")
        objects = values(entry(resources, "/XObject"))
        sides = [side for each in objects for key in ("/Width", "/Height") if isinstance(side := entry(each, key), int)]
        holders = [page, *objects]
        has_text = any(values(entry(each, "/Resources", "/Font")) for each in holders)
        has_pictures_within = any(values(entry(each, "/Resources", "/XObject")) for each in objects)
        forms = [each for each in objects if entry(each, "/Subtype") == Name.Form]
        lengths = [entry(each, "/Length") for each in (*listed(page.get("/Contents")), *forms)]
        is_intricate = sum(length for length in lengths if isinstance(length, int)) > _DETAILED_BYTES
        return float("inf") if has_text or has_pictures_within or is_intricate else max(sides, default=0)

    def check(self, index: int) -> bool:
        """Whether the page must be drawn from its `copy`. Raises UnreadableError if it cannot be drawn whole."""
        page = self._pages[index]
        self._checker.check(page)
        lacks_form = not isinstance(self._pdf.Root.get("/AcroForm"), Dictionary) and _annotations(page, "/Widget")
        return self._checker.has_corrected or bool(lacks_form or _undrawn_lines(page) or _undrawn_values(page))

    def copy(self, index: int) -> bytes:
        """A mended PDF of the page alone."""
        with pikepdf.new() as copy:
            copy.pages.append(pikepdf.Page(self._pages[index]))
            page = copy.pages[0].obj
            form = self._pdf.Root.get("/AcroForm")
            defaults = {
                key: value
                for key in ("/DA", "/DR", "/Q", "/NeedAppearances")
                if (value := entry(form, key)) is not None
            }
            copy.Root.AcroForm = copy.copy_foreign(self._pdf.make_indirect(Dictionary(defaults)))
            copy.Root.AcroForm.Fields = Array([_field(widget) for widget in _annotations(page, "/Widget")])
            if isinstance(layers := self._pdf.Root.get("/OCProperties"), Dictionary):
                copy.Root.OCProperties = copy.copy_foreign(self._pdf.make_indirect(layers))
            for widget in _undrawn_values(page):
                del widget["/AP"]  # so that PDFium makes one
            for annotation in _undrawn_lines(page):
                annotation.AP = Dictionary(N=_line_appearance(copy, annotation))
            copy.save(file := io.BytesIO(), compress_streams=False, stream_decode_level=pikepdf.StreamDecodeLevel.none)
        return file.getvalue()


def _annotations(page: Object, *kinds: str) -> list[Object]:
    return [each for each in listed(page.get("/Annots")) if entry(each, "/Subtype") in kinds]


def _field(widget: Object) -> Object:
    """The topmost field that a widget belongs to."""
    for _ in range(_MOST_PARENTS):
        if isinstance(parent := widget.get("/Parent"), Dictionary):
            widget = parent
    return widget


def _undrawn_values(page: Object) -> list[Object]:
    """The fields that were filled in by a program which kept their empty appearance."""
    return [
        widget
        for widget in _annotations(page, "/Widget")
        if isinstance(value := widget.get("/V", entry(widget, "/Parent", "/V")), String)
        and str(value).strip()
        and isinstance(appearance := entry(widget, "/AP", "/N"), Stream)
        and not pikepdf.parse_content_stream(appearance, "Tj TJ ' \" Do")
    ]


def _undrawn_lines(page: Object) -> list[Object]:
    """PDFium makes up the missing appearance of most annotations, but not of these."""
    return [each for each in _annotations(page, *_LINE_POINTS) if "/AP" not in each and "/Rect" in each]


def _line_appearance(pdf: pikepdf.Pdf, annotation: Object) -> Stream:
    def numbers(value: Object | None) -> list[str]:
        return [f"{each:f}" for each in listed(value) if isinstance(each, int | Decimal)]

    points, colour = numbers(annotation.get(_LINE_POINTS[str(annotation.Subtype)])), numbers(annotation.get("/C"))
    content = [*(numbers(entry(annotation, "/BS", "/W")) or ["1"]), "w"]
    if operator := _COLOUR_OPERATORS.get(len(colour)):
        content += [*colour, operator]
    for start in range(0, len(points) - 1, 2):
        content += [*points[start : start + 2], "l" if start else "m"]
    content.append("s" if annotation.Subtype == Name.Polygon else "S")
    return Stream(pdf, " ".join(content).encode(), Subtype=Name.Form, BBox=annotation.Rect)
