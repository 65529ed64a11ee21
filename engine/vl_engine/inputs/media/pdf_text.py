"""Reads a page's text layer in the renderer's process, and tells from the layout what parts each word from the next."""

import re
from itertools import pairwise
from typing import NamedTuple

import pypdfium2
import pypdfium2.raw as pdfium

from vl_engine.protocol.text_layer import BLOCK_END, HYPHEN, SPACE, WIDE_GAP, WRAP

_MAX_CHARACTERS = 2**14  # a dense page has half as many
_PDFIUM_HYPHEN = "\x02"  # stands for a hyphen and the line break after it
_WORD = re.compile(r"[^\s\x00-\x1f]+")
# In heights of a line.
_TOUCHING, _WIDE, _BLOCK_SPACING, _OTHER_SIZE = 0.1, 0.7, 0.5, 0.15


class _Word(NamedTuple):
    text: str
    before: str  # what PDFium has between it and the word before
    left: float
    right: float
    bottom: float
    top: float


def read_text_layer(page: pypdfium2.PdfPage) -> str:
    """The words in the order in which they are drawn, with one of `protocol.text_layer`'s separators between them."""
    lines: list[list[_Word]] = []
    for word in _words(page):
        if lines and _on_one_line(lines[-1][-1], word):
            lines[-1].append(word)
        else:
            lines.append([word])
    parts = []
    for index, line in enumerate(lines):
        if index:
            parts.append(_line_break(lines[max(index - 2, 0)], lines[index - 1], line))
        parts += [line[0].text, *(_gap(first, second) + second.text for first, second in pairwise(line))]
    # PDFium may give a character as two surrogates.
    return "".join(parts).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "ignore")


def _words(page: pypdfium2.PdfPage) -> list[_Word]:
    text_page = page.get_textpage()
    handle, count = text_page.raw, min(text_page.count_chars(), _MAX_CHARACTERS)
    text = "".join(chr(min(pdfium.FPDFText_GetUnicode(handle, index), 0x10FFFF)) for index in range(count))
    words, end, first, last = [], 0, pdfium.FS_RECTF(), pdfium.FS_RECTF()
    for match in _WORD.finditer(text):
        pdfium.FPDFText_GetLooseCharBox(handle, match.start(), first)
        pdfium.FPDFText_GetLooseCharBox(handle, match.end() - 1, last)
        words.append(_Word(match[0], text[end : match.start()], first.left, last.right, first.bottom, first.top))
        end = match.end()
    text_page.close()
    return words


def _on_one_line(first: _Word, second: _Word) -> bool:
    """PDFium breaks a line at each superscript, and misses some breaks in scans."""
    shared = min(first.top, second.top) - max(first.bottom, second.bottom)
    return second.left >= first.left and shared > min(first.top - first.bottom, second.top - second.bottom) / 3


def _gap(first: _Word, second: _Word) -> str:
    width, height = second.left - first.right, first.top - first.bottom
    if width > _WIDE * height:
        return WIDE_GAP
    return "" if width < _TOUCHING * height and " " not in second.before else SPACE


def _line_break(above: list[_Word], line: list[_Word], below: list[_Word]) -> str:
    last, following = line[-1], below[0]
    if _PDFIUM_HYPHEN in following.before:
        return HYPHEN
    height = last.top - last.bottom
    had_room = last.right + following.right - following.left + height < max(above[-1].right, below[-1].right)
    is_apart = abs(last.bottom - following.top) > _BLOCK_SPACING * height
    is_other_size = abs(following.top - following.bottom - height) > _OTHER_SIZE * height
    goes_on = following.text[0].islower() and last.text[-1] not in ".:"
    return BLOCK_END if (had_room or is_apart or is_other_size) and not goes_on else WRAP
