"""Finds the requests in a file, a part at a time: JSON Lines, a JSON array, or indented objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from vl_engine.errors import StartupError

_CHUNK = 2**16  # characters; a request must begin within the first so many
_SEPARATORS = re.compile(r"[\s,]*")
_ARRAY_PROBLEMS = {"": "the array is not closed", "]": "there is more after the array"}


def read_requests(path: Path, limit: int) -> Iterator[tuple[int, bytes]]:
    """Each one's line number and its text. Bad bytes are kept, so that they fail one line."""
    with path.open("rb") as binary:
        encoding = json.detect_encoding(binary.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            opening = file.read(_CHUNK)
            if re.match(r"\s*(\[\s*[{\]]|\{[ \t]*\n)", opening):
                entries = _values(file, opening, limit)
            elif re.search(r'^[ \t]*\{[ \t]*"', opening, re.MULTILINE) or not opening.strip():
                entries = _lines(file, limit)
            else:
                raise StartupError(
                    f"{path} is neither JSON Lines nor a JSON array: it begins with {opening.strip()[:20]!r}. "
                    'Each line must be a request, such as {"custom_id": "a", "url": "...", "body": {...}}.'
                )
            for number, text in entries:
                yield number, text.encode(errors="surrogateescape")
        except UnicodeDecodeError:
            raise StartupError(f"{path} is not a text file. Save it as UTF-8.") from None


def _lines(file: TextIO, limit: int) -> Iterator[tuple[int, str]]:
    """Of a line past the limit, only enough to show that it is."""
    file.seek(0)
    for number, text in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(2**20)
        if text.strip():
            yield number, text.rstrip("\n")


def _values(file: TextIO, text: str, limit: int) -> Iterator[tuple[int, str]]:
    """`text` has been read already. A syntax error hides where the next value begins, so it ends the job."""
    closing = "]" if text.lstrip().startswith("[") else ""
    line, start, end = 1, 0, text.index("[") + 1 if closing else 0
    while True:
        begin = _SEPARATORS.match(text, end).end()  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, begin), begin
        try:
            end = json.JSONDecoder(strict=False).raw_decode(text, start)[1]
            yield line, text[start:end]
            continue
        except json.JSONDecodeError as error:
            # Only an open string, or an error in the last few characters, can be mended by reading on.
            rest, near_end = text[start:].rstrip(), error.pos > len(text) - len("-Infinity")
            if rest == closing or near_end or error.msg.startswith("Unterminated"):
                if len(rest) <= limit and (more := file.read(max(len(rest), _CHUNK))):  # it doubles what is held
                    text, start, end = text[start:] + more, 0, 0
                    continue
                if rest == closing:
                    return
            after = len(text) - len(text[start + 1 :].lstrip())
            line += text.count("\n", start, after if rest[:1] == "]" else error.pos)
            problem = (closing and _ARRAY_PROBLEMS.get(rest[:1])) or error.msg.removesuffix(" starting at")
            problem = f"a request is larger than max_body_bytes ({limit})" if len(rest) > limit else problem
        except (ValueError, RecursionError):
            problem = "a request nests too deeply, or has too long a number"
        raise StartupError(f"{file.name} cannot be read as JSON, at line {line}: {problem}.")
