"""Reads a PDF's objects with qpdf, for what PDFium does not tell, and mends the pages that it would draw wrongly."""

import io
from decimal import Decimal
from typing import BinaryIO

import pikepdf
from pikepdf import Array, Dictionary, Name, Object, Stream

from vl_engine.inputs.media.pdf_content import ContentChecker, Findings
from vl_engine.inputs.media.pdf_fields import has_flawed_fields, mend_fields
from vl_engine.inputs.media.pdf_streams import entry, inherited, lineage, listed, shown_annotations, values

_DETAILED_BYTES = 2000  # of a page's content: more may be letters that are drawn as outlines
_LINE_POINTS = {"/Line": "/L", "/PolyLine": "/Vertices", "/Polygon": "/Vertices"}
_COLOUR_OPERATORS = {1: "G", 3: "RG", 4: "K"}


class PdfStructure:
    """Pages are counted from 0. Its methods may raise `pikepdf.PdfError`."""

    def __init__(self, file: BinaryIO, page_ids: list[tuple[int, int]] | None = None) -> None:
        """The `page_ids` of an earlier opening save reading every page, which is how they are counted."""
        self._file, self._pdf = file, pikepdf.open(file, inherit_page_attributes=False)
        self.page_ids = page_ids or [page.obj.objgen for page in self._pdf.pages]  # whatever /Count says
        self._checker = ContentChecker(self._pdf, file)
        self._regenerates = entry(self._pdf.Root, "/AcroForm", "/NeedAppearances") is True

    def __len__(self) -> int:
        return len(self.page_ids)

    def close(self) -> None:
        self._pdf.close()
        self._file.close()

    def user_unit(self, index: int) -> float:
        """The points in one of the page's own units."""
        unit = self._page(index).get("/UserUnit")
        return float(unit) if isinstance(unit, int | Decimal) and unit > 0 else 1.0

    def detail(self, index: int) -> float:
        """The longest side of its pictures, in pixels. It is infinite for text and drawings, which have no pixels."""
        page = self._page(index)
        resources = page.get("/Resources")
        objects = values(entry(resources, "/XObject"))
        stated: list[object] = [entry(each, key) for each in objects for key in ("/Width", "/Height")]
        sides = [side for side in stated if isinstance(side, int)]
        holders = [page, *objects]
        has_text = any(values(entry(each, "/Resources", "/Font")) for each in holders)
        has_pictures_within = any(values(entry(each, "/Resources", "/XObject")) for each in objects)
        forms = [each for each in objects if entry(each, "/Subtype") == Name.Form]
        lengths: list[object] = [entry(each, "/Length") for each in (*listed(page.get("/Contents")), *forms)]
        is_intricate = sum(length for length in lengths if isinstance(length, int)) > _DETAILED_BYTES
        return float("inf") if has_text or has_pictures_within or is_intricate else max(sides, default=0)

    def check(self, index: int) -> Findings:
        """Raises UnreadableError if the page cannot be drawn whole."""
        return self._checker.check(self._page(index))

    def needs_mending(self, index: int) -> bool:
        """Whether the page, once checked, must be drawn from its `copy`."""
        page = self._page(index)
        lacks_form = not isinstance(self._pdf.Root.get("/AcroForm"), Dictionary) and _annotations(page, "/Widget")
        is_flawed = lacks_form or _undrawn_lines(page) or has_flawed_fields(page, self._regenerates)
        return self._checker.has_corrected or bool(is_flawed)

    def copy(self, index: int) -> bytes:
        """A mended PDF of the page alone."""
        with pikepdf.new() as copy:
            copy.pages.append(pikepdf.Page(self._page(index)))
            page = copy.pages[0].obj
            form = self._pdf.Root.get("/AcroForm")
            defaults = {
                key: value
                for key in ("/DA", "/DR", "/Q", "/NeedAppearances")
                if (value := entry(form, key)) is not None
            }
            copy.Root.AcroForm = copy.copy_foreign(self._pdf.make_indirect(Dictionary(defaults)))
            mend_fields(copy, page, self._regenerates)
            copy.Root.AcroForm.Fields = Array([lineage(widget)[-1] for widget in _annotations(page, "/Widget")])
            if isinstance(layers := self._pdf.Root.get("/OCProperties"), Dictionary):
                copy.Root.OCProperties = copy.copy_foreign(self._pdf.make_indirect(layers))
            for annotation in _undrawn_lines(page):
                annotation.AP = Dictionary(N=_line_appearance(copy, annotation))
            copy.save(file := io.BytesIO(), compress_streams=False, stream_decode_level=pikepdf.StreamDecodeLevel.none)
        return file.getvalue()

    def _page(self, index: int) -> Object:
        page = self._pdf.get_object(self.page_ids[index])
        if entry(page, "/Type") != Name.Page:  # qpdf makes or repairs such a page only while it reads the tree
            page = self._pdf.pages[index].obj
        if "/Resources" not in page and (resources := inherited(page, "/Resources")) is not None:
            page.Resources = resources
        return page


def _annotations(page: Object, *kinds: str) -> list[Object]:
    return [each for each in shown_annotations(page) if entry(each, "/Subtype") in kinds]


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
