"""Walks the objects that a PDF's page draws. A map has 100,000, so it makes no Python wrapper for each."""

from collections.abc import Iterator
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium


def drawn_objects(page: pypdfium2.PdfPage, kind: int) -> Iterator[Any]:
    """PDFium's handles of those of one kind, in the page's forms too."""
    pending = [pdfium.FPDFPage_GetObject(page.raw, index) for index in range(pdfium.FPDFPage_CountObjects(page))]
    while pending:
        found = pdfium.FPDFPageObj_GetType(each := pending.pop())
        if found == kind:
            yield each
        elif found == pdfium.FPDF_PAGEOBJ_FORM:
            pending += (pdfium.FPDFFormObj_GetObject(each, at) for at in range(pdfium.FPDFFormObj_CountObjects(each)))
