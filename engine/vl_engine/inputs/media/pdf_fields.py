"""Mends the form fields and notes of a PDF's page whose text PDFium would leave out."""

import contextlib
import enum
import functools
import re
import textwrap
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path

import pikepdf
from pikepdf import Array, Dictionary, Name, Object, Stream, String
from PIL import ImageFont

from vl_engine.inputs.media.pdf_content import TEXT_OPERATORS, shown_strings
from vl_engine.inputs.media.pdf_streams import damaged, entry, inherited, shown_annotations

_BEYOND_LATIN_1 = re.compile(r"[^\0-\xff]")
_IN_NO_CODE_PAGE = re.compile("[\u0180-\u02af\u1e00-\u1fff]")  # PDFium sets a field's text by Windows code pages
_FONT_FILES = ("LiberationSans-Regular.ttf", "DejaVuSans.ttf")
_NO_LETTER = "\uffff"
_FONT_SIZE = re.compile(r"(\d*\.?\d+)\s+Tf")
_MULTILINE, _PASSWORD = 1 << 12, 1 << 13
_NONSYMBOLIC = 1 << 5
_FIRST_CODE, _MOST_LETTERS = 33, 223
_DEFAULT_SIZE, _MARGIN = 12, 2  # points
_LETTER_WIDTH, _LINE_HEIGHT, _DESCENT = 0.7, 1.2, 0.25  # in font sizes
_PATH_OPERATORS, _FILLS = ("m", "l", "c", "v", "y", "re"), ("f", "F", "f*", "B", "B*", "b", "b*")
_MOST_FRAME_POINTS, _FRAME_WIDTH = 20, 0.8  # the width is a share of the field's


class _AppearanceKind(enum.Enum):
    NONE = enum.auto()
    EMPTY = enum.auto()  # as when a program fills in a field and keeps its appearance
    TEXT = enum.auto()
    OUTLINES = enum.auto()


class _Remedy(enum.Enum):
    REGENERATE = enum.auto()  # PDFium makes the appearance
    TYPESET = enum.auto()
    KEEP_TEXT = enum.auto()  # though the form asks for new appearances
    KEEP_OUTLINES = enum.auto()


def has_flawed_fields(page: Object, regenerates: bool) -> bool:
    return any(_remedy(each, regenerates) for each in shown_annotations(page))


def mend_fields(pdf: pikepdf.Pdf, page: Object, regenerates: bool) -> None:
    """PDFium never replaces a note's or a stamp's appearance. A note's letters are checked later; a stamp has none."""
    embed = functools.cache(lambda path: Stream(pdf, path.read_bytes()))
    for annotation in shown_annotations(page):
        remedy, text = _remedy(annotation, regenerates), _text(annotation)
        if remedy is _Remedy.REGENERATE:
            del annotation["/AP"]
        elif remedy is _Remedy.KEEP_OUTLINES:
            annotation.Subtype = Name.Stamp
        elif remedy:
            if remedy is _Remedy.TYPESET:
                annotation.AP = Dictionary(N=_typeset(pdf, annotation, text, embed))
            annotation.Subtype, annotation.Contents = Name.FreeText, String(text)


def _text(annotation: Object) -> str:
    kind = annotation.get("/Subtype")
    value = inherited(annotation, "/V") if kind == Name.Widget else annotation.get("/Contents")
    is_text = kind in (Name.Widget, Name.FreeText) and isinstance(value, String)
    return unicodedata.normalize("NFC", str(value)).strip() if is_text else ""


def _flags(widget: Object) -> int:
    return flags if isinstance(flags := inherited(widget, "/Ff"), int) else 0


def _remedy(annotation: Object, regenerates: bool) -> _Remedy | None:
    if not (text := _text(annotation)):
        return None
    look = _look(entry(annotation, "/AP", "/N"))
    if look is _AppearanceKind.OUTLINES and _BEYOND_LATIN_1.search(text):
        return _Remedy.KEEP_OUTLINES
    if annotation.Subtype != Name.Widget:
        return None
    if _IN_NO_CODE_PAGE.search(text) and len(set(text)) <= _MOST_LETTERS and not _flags(annotation) & _PASSWORD:
        if look is _AppearanceKind.TEXT:
            return _Remedy.KEEP_TEXT if regenerates else None
        return _Remedy.TYPESET if "/Rect" in annotation else None
    return _Remedy.REGENERATE if look is _AppearanceKind.EMPTY else None


def _look(appearance: Object | None) -> _AppearanceKind:
    """A filled shape is taken for a letter unless it is simple and spans the field, as a background or border does."""
    if not isinstance(appearance, Stream):
        return _AppearanceKind.NONE
    box, look = appearance.get("/BBox"), _AppearanceKind.EMPTY
    width = pikepdf.Rectangle(box).width if isinstance(box, Array) else 0
    xs: list[float] = []
    for each in pikepdf.parse_content_stream(appearance):
        operator = str(each.operator)
        if operator == "Do" or (operator in TEXT_OPERATORS and any(text.strip(b" ") for text in shown_strings(each))):
            return _AppearanceKind.TEXT
        if operator in _PATH_OPERATORS:
            numbers = [float(number) for number in each.operands if isinstance(number, int | Decimal)][::2]
            xs += [*numbers[:1], sum(numbers)] if operator == "re" else numbers
        elif operator in (*_FILLS, "S", "s", "n"):
            if operator in _FILLS and xs and (len(xs) > _MOST_FRAME_POINTS or max(xs) - min(xs) < _FRAME_WIDTH * width):
                look = _AppearanceKind.OUTLINES
            xs = []
    return look


def _font_for(letters: str) -> Path:
    """An installed one that has them all. Liberation has Vietnamese letters only from its version 2 on."""
    for file in _FONT_FILES:
        with contextlib.suppress(OSError):
            font = ImageFont.truetype(file, _DEFAULT_SIZE, layout_engine=ImageFont.Layout.BASIC)
            if bytes(font.getmask(_NO_LETTER)) not in (bytes(font.getmask(letter)) for letter in letters):
                return Path(str(font.path))
    code = ord(max(letters))
    raise damaged(f"no font has the letters of one of its fields, such as U+{code:04X}. Install fonts-dejavu-core")


def _typeset(pdf: pikepdf.Pdf, widget: Object, text: str, embed: Callable[[Path], Stream]) -> Stream:
    """In black from the left, and small enough to fit. The font's encoding lists the text's own letters."""
    box = pikepdf.Rectangle(pikepdf.Array(widget.Rect))
    width, height = max(box.width - 2 * _MARGIN, 1), max(box.height, 1)
    stated = _FONT_SIZE.search(str(inherited(widget, "/DA")))
    size = min((stated and float(stated[1])) or _DEFAULT_SIZE, height)
    is_multiline = _flags(widget) & _MULTILINE
    while True:
        columns = max(int(width / size / _LETTER_WIDTH), 1)
        lines = [line for paragraph in text.splitlines() for line in textwrap.wrap(paragraph, columns) or [""]]
        if not is_multiline:
            lines = [" ".join(text.split())]
        if size < 1 or (max(map(len, lines)) <= columns and len(lines) * size * _LINE_HEIGHT <= height):
            break
        size *= 0.9
    codes = {letter: code for code, letter in enumerate(sorted(set("".join(lines))), _FIRST_CODE)}
    encoding = Dictionary(Differences=[_FIRST_CODE, *(Name(f"/uni{ord(letter):04X}") for letter in codes)])
    encoding.BaseEncoding = Name.WinAnsiEncoding
    descriptor = Dictionary(Flags=_NONSYMBOLIC, FontFile2=embed(_font_for("".join(codes))))
    font = Dictionary(Type=Name.Font, Subtype=Name.TrueType, BaseFont=Name.Field, Encoding=encoding)
    font.FontDescriptor = descriptor
    leading = size * _LINE_HEIGHT
    top = (height if is_multiline else (height + leading) / 2) + size * _DESCENT
    shown = "".join(f"<{bytes(map(codes.__getitem__, line)).hex()}> ' " for line in lines)
    return Stream(
        pdf,
        f"BT /F {size:f} Tf {leading:f} TL {_MARGIN} {top:f} Td {shown}ET".encode(),
        Subtype=Name.Form,
        BBox=[0, 0, box.width, box.height],
        Resources=Dictionary(Font=Dictionary(F=font)),
    )
