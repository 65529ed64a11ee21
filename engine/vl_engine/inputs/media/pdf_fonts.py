"""Finds a substitute for a font that a PDF does not embed, and refuses a page whose letters the substitute lacks."""

import ctypes
from collections.abc import Iterator
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from vl_engine.inputs.media.pdf_objects import drawn_objects
from vl_engine.inputs.media.pdf_streams import damaged

_INVISIBLE = (pdfium.FPDF_TEXTRENDERMODE_INVISIBLE, pdfium.FPDF_TEXTRENDERMODE_CLIP)
_UNSEEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
_TEXT_KEYS = {pdfium.FPDF_ANNOT_WIDGET: b"V", pdfium.FPDF_ANNOT_FREETEXT: b"Contents"}
_LATIN_1_END, _UNICODE_END = 0x100, 0x110000
_BOLD = 600
_NO_WIDTH = 0.1  # points
_ADVICE = "Embed the font, or install one such as fonts-noto-cjk or fonts-liberation"


class SystemFonts(pypdfium2.PdfSysfontBase):
    """Where no installed font has the name, PDFium takes its own, which has only Western Europe's letters."""

    def MapFont(self, this: Any, weight: int, italic: int, charset: int, family: int, face: Any, unused: Any) -> Any:
        font = super().MapFont(this, weight, italic, charset, family, face, unused)
        if font or charset not in (pdfium.FXFONT_ANSI_CHARSET, pdfium.FXFONT_DEFAULT_CHARSET):
            return font
        name = ctypes.string_at(face)
        if family & pdfium.FXFONT_FF_FIXEDPITCH or b"Courier" in name:
            kind = b"Mono"
        else:
            kind = b"Serif" if family & pdfium.FXFONT_FF_ROMAN or b"Times" in name else b"Sans"
        words = [b"Liberation", kind]
        if weight >= _BOLD or b"Bold" in name:
            words.append(b"Bold")
        if italic or b"Italic" in name or b"Oblique" in name:
            words.append(b"Italic")
        return self.GetFont(this, ctypes.create_string_buffer(b" ".join(words)))


def check_letters(page: pypdfium2.PdfPage) -> None:
    """Call it once the page is drawn, since it alters the page. Raises UnreadableError."""
    _widen_empty_texts(page)
    text_page, checked = page.get_textpage(), set()
    for index in range(text_page.count_chars()):
        if not _may_be_missing(code := pdfium.FPDFText_GetUnicode(text_page.raw, index)):
            continue
        text = pdfium.FPDFText_GetTextObject(text_page.raw, index)
        if not text or pdfium.FPDFTextObj_GetTextRenderMode(text) in _INVISIBLE:
            continue
        font = pdfium.FPDFTextObj_GetFont(text)
        if (key := (ctypes.addressof(font.contents), code)) not in checked and not _has_letter(font, code):
            pdfium.FPDFFont_GetBaseFontName(font, name := ctypes.create_string_buffer(128), len(name))
            raise damaged(
                f"its font {name.value.decode('latin-1')!a} is not embedded, and this machine's substitute lacks the "
                f"letter U+{code:04X}. {_ADVICE}"
            )
        checked.add(key)
    text_page.close()


def check_annotation_letters(page: pypdfium2.PdfPage) -> None:
    """Call it once the page is drawn, when fields have appearances. Raises UnreadableError."""
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        code = _missing_letter(annotation)
        pdfium.FPDFPage_CloseAnnot(annotation)
        if code:
            raise damaged(f"no font has the letter U+{code:04X} of one of its fields or notes. Print it to a PDF")


def _widen_empty_texts(page: pypdfium2.PdfPage) -> None:
    """PDFium lists no text that has no width, as when all its glyphs are missing. An outline gives it one."""
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    for text in drawn_objects(page, pdfium.FPDF_PAGEOBJ_TEXT):
        pdfium.FPDFPageObj_GetBounds(text, left, bottom, right, top)
        if right.value - left.value < _NO_WIDTH and pdfium.FPDFTextObj_GetTextRenderMode(text) not in _INVISIBLE:
            pdfium.FPDFTextObj_SetTextRenderMode(text, pdfium.FPDF_TEXTRENDERMODE_STROKE)
            pdfium.FPDFPageObj_SetStrokeWidth(text, 1)
            pdfium.FPDFPageObj_Transform(text, 1, 0, 0, 1, 0, 0)  # which measures it anew


def _may_be_missing(code: int) -> bool:
    return _LATIN_1_END <= code < _UNICODE_END and chr(code).isalnum()


def _has_letter(font: Any, code: int) -> bool:
    if pdfium.FPDFFont_GetIsEmbedded(font) or pdfium.FPDFFont_GetGlyphPath(font, code, 1):
        return True
    pdfium.FPDFFont_GetFontData(font, None, 0, size := ctypes.c_size_t())
    return not size.value  # a Type 3 font, whose glyphs are drawings in the file, needs no substitute


def _missing_letter(annotation: Any) -> int | None:
    key = _TEXT_KEYS.get(pdfium.FPDFAnnot_GetSubtype(annotation))
    if not key or pdfium.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
        return None
    if pdfium.FPDFAnnot_GetValueType(annotation, key) != pdfium.FPDF_OBJECT_STRING:  # a button's value is a name
        return None
    value = (ctypes.c_ushort * (size := pdfium.FPDFAnnot_GetStringValue(annotation, key, None, 0)))()
    pdfium.FPDFAnnot_GetStringValue(annotation, key, value, size)
    if not (codes := sorted(filter(_may_be_missing, set(value)))):
        return None
    drawn = list(_objects(annotation))
    if any(pdfium.FPDFPageObj_GetType(each) in (pdfium.FPDF_PAGEOBJ_FORM, pdfium.FPDF_PAGEOBJ_IMAGE) for each in drawn):
        return None  # the file brings its own picture of the text
    fonts = list(filter(None, map(pdfium.FPDFTextObj_GetFont, drawn)))
    return next((code for code in codes if not any(_has_letter(font, code) for font in fonts)), None)


def _objects(annotation: Any) -> Iterator[Any]:
    for index in range(pdfium.FPDFAnnot_GetObjectCount(annotation)):
        yield pdfium.FPDFAnnot_GetObject(annotation, index)
