"""Reads a PDF's entries and streams, which may be flawed, and says why one cannot be decoded."""

import zlib
from typing import NamedTuple

import pikepdf
from pikepdf import Array, Dictionary, Object, Stream

_CHUNK = 2**20
_FLUSH = b"\0\0\xff\xff"  # some writers end a compressed stream with this, and with no last block
_MOST_PARENTS = 32
_UNSEEN = 2 | 32  # an annotation's flags Hidden and NoView


class UnreadableError(Exception):
    """Its message goes on from the name of the file or the page."""


def damaged(cause: str) -> UnreadableError:
    return UnreadableError(f"cannot be drawn whole: {cause}")


def listed(value: Object | None) -> list[Object]:
    """For an entry that may hold one object or an array of them."""
    return [] if value is None else list(value.as_list()) if isinstance(value, Array) else [value]


def entry(owner: Object | None, *keys: str) -> Object | None:
    """None wherever a flawed file has something else in place of a dictionary."""
    for key in keys:
        owner = owner.get(key) if isinstance(owner, Dictionary | Stream) else None
    return owner


def values(dictionary: Object | None) -> list[Object]:
    return [value for _, value in dictionary.items()] if isinstance(dictionary, Dictionary) else []


def lineage(item: Object) -> list[Object]:
    """A page or a field, and then its parents."""
    items = [item]
    while len(items) <= _MOST_PARENTS and isinstance(parent := items[-1].get("/Parent"), Dictionary):
        items.append(parent)
    return items


def inherited(item: Object, key: str) -> Object | None:
    return next((each[key] for each in lineage(item) if key in each), None)


def shown_annotations(page: Object) -> list[Object]:
    annotations = (each for each in listed(page.get("/Annots")) if isinstance(each, Dictionary))
    return [each for each in annotations if not (isinstance(flags := each.get("/F"), int) and flags & _UNSEEN)]


def filters(stream: Object) -> list[str]:
    return [str(name) for name in listed(stream.get("/Filter"))]


class Decoded(NamedTuple):
    size: int | None  # None where a further filter, such as a picture's own format, is still to be undone
    fails_checksum: bool = False  # which proves no damage, since some writers get it wrong


def check_stream(stream: Object, subject: str) -> Decoded:
    """Raises UnreadableError. qpdf would pass over a cut, and hold all the result in memory."""
    names = filters(stream)
    for index, name in enumerate(names):
        if name in ("/FlateDecode", "/Fl"):
            decoded = _inflate(encoded(stream, index, subject), subject)
            return decoded if index == len(names) - 1 else decoded._replace(size=None)
        if name.startswith(("/DCT", "/JPX", "/JBIG2", "/CC")):
            return Decoded(None)
    return Decoded(len(read_stream(stream, subject)))


def encoded(stream: Object, index: int, subject: str) -> bytes:
    """The data that the filter with this index is given."""
    if not (outer := listed(stream.get("/Filter"))[:index]):
        return stream.read_raw_bytes()
    with pikepdf.new() as scratch:
        return read_stream(Stream(scratch, stream.read_raw_bytes(), Filter=Array(outer)), subject)


def read_stream(stream: Object, subject: str) -> bytes:
    try:
        return stream.read_bytes(pikepdf.StreamDecodeLevel.specialized)
    except (pikepdf.PdfError, RuntimeError):
        raise damaged(f"{subject} is damaged") from None


def _inflate(data: bytes, subject: str) -> Decoded:
    if not data.strip():
        return Decoded(0)
    inflater, size, checksum = zlib.decompressobj(-zlib.MAX_WBITS), 0, 1
    try:
        for start in range(2, len(data), _CHUNK):  # past the header
            rest = data[start : start + _CHUNK]
            while chunk := inflater.decompress(rest, _CHUNK):
                size, checksum, rest = size + len(chunk), zlib.adler32(chunk, checksum), inflater.unconsumed_tail
    except zlib.error:
        raise damaged(f"{subject} is damaged") from None
    if not inflater.eof and not data.rstrip(b"\r\n").endswith(_FLUSH):
        raise damaged(f"{subject} is cut short")
    stated = inflater.unused_data[:4]
    return Decoded(size, len(stated) == 4 and int.from_bytes(stated) not in (checksum, 0))
