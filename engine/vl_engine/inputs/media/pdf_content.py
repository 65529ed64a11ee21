"""Checks that all that a PDF's page draws is there and can be decoded. PDFium leaves out the rest, and says nothing."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import pikepdf
from pikepdf import Dictionary, Name, Object, Stream, String

from vl_engine.inputs.media.pdf_pictures import check_picture
from vl_engine.inputs.media.pdf_streams import (
    check_stream,
    damaged,
    entry,
    filters,
    listed,
    read_stream,
    shown_annotations,
    values,
)

TEXT_OPERATORS = ("Tj", "TJ", "'", '"')
_OPERATOR = re.compile(
    r"""[bBfTW]\*|B[DM]C|[BE][TX]|EMC|[DM]P|Do|d[01]|cm|cs|CS|gs|r[egi]|RG|scn?|SCN?|sh|T[cdDfjJLmrswz]|INLINE IMAGE"""
    r"""|[bBcdfFgGhijJkKlmMnqQsSvwWy'"]"""
)
_RESOURCE_KINDS = {
    "Do": "/XObject",
    "Tf": "/Font",
    "scn": "/Pattern",
    "SCN": "/Pattern",
    "sh": "/Shading",
    "gs": "/ExtGState",
}
_MOST_SYNTAX_ERRORS = 16  # a few stray brackets are common, and lose nothing
_INVISIBLE_MODES = (3, 7)
_NULL_CONTENTS = re.compile(rb"/Contents\s+null")
_INLINE_PICTURE = re.compile(rb"BI\s*/")
_PATHS = re.compile(rb"([/()<>\[\]%][^/()<>\[\]%]{160})[^/()<>\[\]%]{64,}")  # all but the start of a run with no name
_STRAY_OPENING = re.compile(rb"(?<!\\)\((?:[(\s\0Q]|ET|EMC){0,64}\Z")  # of a string that swallows nothing that is drawn
_ZEROS, _FEWEST_ZEROS = bytes(256), 16
_DAMAGED = "its content is damaged"


@dataclass
class Findings:
    """What a page has that only PDFium can check."""

    has_text: bool = False
    has_jbig2: bool = False


@dataclass(frozen=True)
class _Scope:
    own: Object | None
    page: Object | None

    def named(self, kind: str) -> Object | None:
        """As in PDFium, a form takes from its page each kind of resource of which it lists none."""
        return own if isinstance(own := entry(self.own, kind), Dictionary) else entry(self.page, kind)


class ContentChecker:
    """It reads each picture and font of a file once. It corrects a JPEG in place, and notes that in `has_corrected`."""

    def __init__(self, pdf: pikepdf.Pdf, file: BinaryIO) -> None:
        self._pdf, self._file = pdf, file
        self._sound: set[tuple[int, int]] = set()
        self.has_corrected = False

    def check(self, page: Object) -> Findings:
        """Raises UnreadableError."""
        findings, seen = Findings(), set()
        scope = _Scope(page.get("/Resources"), page.get("/Resources"))
        looks = (entry(each, "/AP", "/N") for each in shown_annotations(page))
        pending: list[tuple[Object, _Scope]] = [(each, scope) for each in looks if isinstance(each, Stream)]
        pending += self._used(self._contents(page), scope, "its content", findings)
        while pending:
            item, scope = pending.pop()
            if item.objgen in seen:
                continue
            seen.add(item.objgen)
            if item.get("/Subtype") == Name.Image:
                findings.has_jbig2 |= "/JBIG2Decode" in filters(item)
                if item.objgen not in self._sound:
                    self.has_corrected |= check_picture(item, scope.named("/ColorSpace"))
                    self._sound.add(item.objgen)
                pending += [(mask, scope) for key in ("/SMask", "/Mask") if isinstance(mask := item.get(key), Stream)]
            elif "/ShadingType" in item:
                check_stream(item, "a part of its content")
            else:
                scope = _Scope(item.get("/Resources", scope.own), scope.page)
                pending += self._used([item], scope, "a part of its content", findings)
        return findings

    def _contents(self, page: Object) -> list[Object]:
        contents = listed(page.get("/Contents"))
        is_null = dict(page.items()).get("/Contents", ()) is None  # `get` takes that for no entry
        if (is_null and not self._writes_null_contents) or not all(isinstance(each, Stream) for each in contents):
            raise damaged("its content is missing from the file")
        return contents

    @functools.cached_property
    def _writes_null_contents(self) -> bool:
        """qpdf reads a reference to a lost object as it reads `null`, so only the file's text tells them apart."""
        packed = (each for each in self._pdf.objects if entry(each, "/Type") == Name.ObjStm)
        if any(_NULL_CONTENTS.search(each.read_bytes()) for each in packed):
            return True
        self._file.seek(0)
        return any(map(_NULL_CONTENTS.search, self._file))

    def _used(self, streams: list[Object], scope: _Scope, subject: str, found: Findings) -> list[tuple[Object, _Scope]]:
        """Checks a page's or a form's content, and returns the streams that it draws, of all those that it lists."""
        data = _read_content(streams, subject)
        found.has_text |= b"BT" in data
        if _INLINE_PICTURE.search(data):
            outline = data
        elif _ZEROS in data.rstrip(b"\0\r\n "):
            raise damaged(_DAMAGED)
        else:  # parsing a map's paths would take longer than drawing them
            outline = _PATHS.sub(rb"\1\n", b"%\n" + data)
        names = set()
        for each in _parse(outline, *_RESOURCE_KINDS, "BI", "ID", "EI"):
            if isinstance(each, pikepdf.ContentStreamInlineImage):
                _check_inline_picture(each.iimage)
            elif kind := _RESOURCE_KINDS.get(str(each.operator)):
                names |= {(kind, name) for name in each.operands if isinstance(name, Name)}
        used: list[tuple[Object, _Scope]] = []
        unknown_fonts: dict[Object, Object] = {}
        for kind, name in names:
            item = entry(scope.named(kind), name)  # type: ignore[arg-type]
            if kind == "/ExtGState":
                item = entry(item, "/SMask", "/G")
            if isinstance(item, Stream):
                used.append((item, scope))
            elif kind == "/XObject":
                raise damaged("a picture or a part of its content is missing from the file")
            elif kind == "/Font" and isinstance(item, Dictionary):
                self._check_font(item)
                if _has_unknown_letters(item):
                    unknown_fonts[name] = item
        if unknown_fonts:
            _check_nothing_shown(data, unknown_fonts)
        return used

    def _check_font(self, font: Object) -> None:
        if not font.is_indirect or font.objgen not in self._sound:
            for program in _programs(font):
                check_stream(program, _font_subject(font))
            self._sound.add(font.objgen)


def shown_strings(instruction: Any) -> Iterator[bytes]:
    """Of one of the `TEXT_OPERATORS`."""
    return (bytes(each) for operand in instruction.operands for each in listed(operand) if isinstance(each, String))


def _read_content(streams: list[Object], subject: str) -> bytes:
    checks = [check_stream(each, subject) for each in streams]
    parts = [read_stream(each, subject) for each, check in zip(streams, checks, strict=True) if check.size != 0]
    if any(len(part) >= _FEWEST_ZEROS and not part.strip(b"\0") for part in parts):
        raise damaged(_DAMAGED)
    data = b"\n".join(parts)
    if stray := _STRAY_OPENING.search(data, max(len(data) - 256, 0)):
        data = data[: stray.start()]
    # Damaged data that still inflates is seldom made of operators alone.
    if any(check.fails_checksum for check in checks) and not all(
        _OPERATOR.fullmatch(str(each.operator)) for each in _parse(data)
    ):
        raise damaged(_DAMAGED)
    return data


def _parse(data: bytes, *operators: str) -> list[Any]:
    """The instructions with these operators, or else all."""
    with pikepdf.new() as scratch:
        try:
            instructions = pikepdf.parse_content_stream(Stream(scratch, data), " ".join(operators))
        except (pikepdf.PdfError, TypeError):
            raise damaged(_DAMAGED) from None
        errors = scratch.get_warnings()
    if len(errors) > _MOST_SYNTAX_ERRORS or any("EOF" in error for error in errors):
        raise damaged(_DAMAGED)
    return instructions


def _check_inline_picture(picture: pikepdf.PdfInlineImage) -> None:
    if {"/DCTDecode", "/FlateDecode"} & set(filters(picture.obj)):
        entries = {key: picture.obj[key] for key in ("/Width", "/Height", "/Filter") if key in picture.obj}
        with pikepdf.new() as scratch:
            check_picture(Stream(scratch, picture.read_raw_bytes(), entries), None)


def _font_subject(font: Object) -> str:
    return f"its font {str(font.get('/BaseFont', ''))[1:64]!a}"


def _descendant(font: Object) -> Object:
    return next(iter(listed(font.get("/DescendantFonts"))), font)


def _programs(font: Object) -> list[Object]:
    files = [entry(_descendant(font), "/FontDescriptor", key) for key in ("/FontFile", "/FontFile2", "/FontFile3")]
    return [each for each in (*files, *values(font.get("/CharProcs"))) if isinstance(each, Stream)]


def _has_unknown_letters(font: Object) -> bool:
    """Its codes then number the glyphs of a font that is not there, and a substitute would show other letters."""
    is_numbered = entry(_descendant(font), "/CIDSystemInfo", "/Ordering") == "Identity"
    return is_numbered and "/ToUnicode" not in font and not _programs(font)


def _check_nothing_shown(data: bytes, fonts: dict[Object, Object]) -> None:
    """In these fonts, but for spaces and invisible text."""
    font: Object | None = None
    mode, saved = 0, []
    for each in _parse(data, "q", "Q", "Tf", "Tr", *TEXT_OPERATORS):
        operator, first = str(each.operator), next(iter(each.operands), None)
        if operator == "q":
            saved.append((font, mode))
        elif operator == "Q":
            font, mode = saved.pop() if saved else (font, mode)
        elif operator == "Tf":
            font = fonts.get(first) if isinstance(first, Name) else None
        elif operator == "Tr":
            mode = first if isinstance(first, int) else 0
        elif font is not None and mode not in _INVISIBLE_MODES:
            # The glyph that fonts of each format have, by custom, for a space.
            space = b"\0\3" if entry(_descendant(font), "/Subtype") == Name.CIDFontType2 else b"\0\1"
            if any(text != space * (len(text) // 2) for text in shown_strings(each)):
                raise damaged(
                    f"{_font_subject(font)} is not embedded, and the file does not say which letters it has. "
                    "Embed the font"
                )
