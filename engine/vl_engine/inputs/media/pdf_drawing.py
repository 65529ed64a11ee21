"""Draws a PDF's page in the renderer's process, and refuses one whose letters or pictures PDFium has left out."""

import pypdfium2
import pypdfium2.raw as pdfium

from vl_engine.inputs.media.pdf_content import Findings
from vl_engine.inputs.media.pdf_fonts import check_annotation_letters, check_letters
from vl_engine.inputs.media.pdf_objects import drawn_objects
from vl_engine.inputs.media.pdf_streams import damaged


def draw_page(page: pypdfium2.PdfPage, width: int, height: int, findings: Findings) -> bytearray:
    """Rows of RGB. Each side is scaled by itself, as resizing an image to whole tokens does."""
    bitmap = pypdfium2.PdfBitmap.new_native(width, height, pdfium.FPDFBitmap_BGR, rev_byteorder=True)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    drawing = (bitmap, page, 0, 0, width, height, 0, pdfium.FPDF_ANNOT | pdfium.FPDF_REVERSE_BYTE_ORDER)
    pdfium.FPDF_RenderPageBitmap(*drawing)
    if page.formenv:
        pdfium.FPDF_FFLDraw(page.formenv, *drawing)
    pixels = bytearray(bitmap.buffer)
    bitmap.close()
    if findings.has_text:
        check_letters(page)
    check_annotation_letters(page)
    if (is_blank := pixels.count(255) == len(pixels)) or findings.has_jbig2:
        _check_pictures(page, is_blank)
    return pixels


def _check_pictures(page: pypdfium2.PdfPage, is_blank: bool) -> None:
    """Decodes again those that only PDFium can check, which takes as long as drawing them."""
    for picture in drawn_objects(page, pdfium.FPDF_PAGEOBJ_IMAGE):
        if is_blank or "JBIG2Decode" in pypdfium2.PdfObject(picture, page=page).get_filters():
            if not (bitmap := pdfium.FPDFImageObj_GetBitmap(picture)):
                raise damaged("a picture in it is damaged, or in a form that cannot be read")
            pdfium.FPDFBitmap_Destroy(bitmap)
