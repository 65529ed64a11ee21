"""Checks that all that a PDF's page draws is there and can be decoded. PDFium leaves out the rest, and says nothing."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from decimal import Decimal

import pikepdf
import simplejpeg
from pikepdf import Array, Dictionary, Name, Object, Stream
from PIL import Image

_CHUNK = 2**20
_FLUSH = b"\0\0\xff\xff"  # some writers end a compressed stream with this, and with no last block
_MOST_SYNTAX_ERRORS = 16  # a few stray brackets are common, and lose nothing
_RESOURCE_KINDS = {"Do": "/XObject", "Tf": "/Font", "scn": "/Pattern", "SCN": "/Pattern", "sh": "/Shading"}
_COMPONENTS = {"/DeviceRGB": 3, "/DeviceCMYK": 4}
_LOST_DATA = re.compile(r"premature end|bad (huffman|arithmetic) code|instead of RST|bogus|empty|maximum|missing", re.I)
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_MARKER = re.compile(rb"\xff+([^\0\xff])")
_PADDING = 64  # bytes that may follow the end marker
_MOST_JPEG_ROWS = 65500  # that libjpeg reads
_DAMAGED_JPEG = "a JPEG picture in it is damaged or cut short"
_FAX_END, _NO_FAX_CODE = "000000000001" * 2, bytes(4)
_FAX_FILLERS = b"\xff", b"\x55"  # rows like the one above, and rows whose edges move left
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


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


def _filters(stream: Object) -> list[str]:
    return [str(name) for name in listed(stream.get("/Filter"))]


class StreamChecker:
    """It reads each object of a file once. It corrects a JPEG's header in place, and notes that in `has_corrected`."""

    def __init__(self, pdf: pikepdf.Pdf) -> None:
        self._pdf = pdf
        self._sound: set[tuple[int, int]] = set()
        self.has_corrected = False

    def check(self, page: Object) -> None:
        """Raises UnreadableError."""
        seen: set[tuple[int, int]] = set()
        contents = listed(page.get("/Contents"))
        is_dangling = dict(page.items()).get("/Contents", ()) is None  # `get` takes that for no entry
        if is_dangling or not all(isinstance(each, Stream) for each in contents):
            raise damaged("its content is missing from the file")
        for stream in contents:
            _decoded_size(stream, "its content")
        resources = page.get("/Resources")
        pending = [*self._used(page, resources), *((each, resources) for each in _appearances(page))]
        while pending:
            item, resources = pending.pop()
            if item.is_indirect and (item.objgen in seen or item.objgen in self._sound):
                continue
            seen.add(item.objgen)
            if not isinstance(item, Stream):
                _check_font(item)
            elif item.get("/Subtype") == Name.Image:
                self._check_picture(item)
                pending += [(mask, None) for key in ("/SMask", "/Mask") if isinstance(mask := item.get(key), Stream)]
            else:
                _decoded_size(item, "a part of its content")
                if "/ShadingType" not in item:
                    pending += self._used(item, item.get("/Resources", resources))
        self._sound |= seen

    def _used(self, content: Object, resources: Object | None) -> list[tuple[Object, Object | None]]:
        """The resources that a page or a form draws, which may be few of those that it lists."""
        self._pdf.get_warnings()
        try:
            instructions = pikepdf.parse_content_stream(content, " ".join(_RESOURCE_KINDS))
        except (pikepdf.PdfError, TypeError):
            raise damaged("its content is damaged") from None
        errors = self._pdf.get_warnings()
        if len(errors) > _MOST_SYNTAX_ERRORS or any("EOF" in error for error in errors):
            raise damaged("its content is damaged")
        names = {
            (_RESOURCE_KINDS[str(each.operator)], name)
            for each in instructions
            for name in each.operands
            if isinstance(name, Name)
        }
        used = []
        for kind, name in names:
            if isinstance(item := entry(resources, kind, name), Dictionary | Stream):  # type: ignore[arg-type]
                used.append((item, resources))
            elif kind == "/XObject":
                raise damaged("a picture or a part of its content is missing from the file")
        return used

    def _check_picture(self, picture: Object) -> None:
        size, last = _decoded_size(picture, "a picture in it"), "".join(_filters(picture)[-1:])
        width, height = picture.get("/Width"), picture.get("/Height")
        if not isinstance(width, int | Decimal) or not isinstance(height, int | Decimal):
            raise damaged("a picture in it has no size")
        if last in ("/DCTDecode", "/DCT"):
            self._check_jpeg(picture, int(height))
        elif last == "/JPXDecode":
            _check_jpeg_2000(self._encoded(picture))
        elif last in ("/CCITTFaxDecode", "/CCF"):
            _check_fax(self._encoded(picture), _last_parameters(picture), int(height))
        elif size is not None:
            bits = int(picture.get("/BitsPerComponent", 1)) * _components(picture)
            if 8 * size < width * (height - 1) * bits:
                raise damaged("a picture in it is cut short")

    def _check_jpeg(self, picture: Object, height: int) -> None:
        stored = self._encoded(picture)
        data = stored if _JPEG_END in stored[-_PADDING:] else stored + _JPEG_END
        data = data[max(data.find(_JPEG_START), 0) :]
        if (place := _jpeg_height_place(data)) is None:
            raise damaged(_DAMAGED_JPEG)
        if not _is_whole_jpeg(data, place):
            # A scanner writes the header before it knows the sheet's length. The PDF's own height is the true one.
            data = data[:place] + (height % 2**16).to_bytes(2) + data[place + 2 :]
            if not _is_whole_jpeg(data, place):
                raise damaged(_DAMAGED_JPEG)
        if data != stored:
            picture.write(data, filter=Name.DCTDecode, decode_parms=_last_parameters(picture))
            self.has_corrected = True
        if data[place + 4 : place + 5] == b"\1" and _components(picture) > 1:  # PDFium would leave it out
            picture.ColorSpace, self.has_corrected = Name.DeviceGray, True

    def _encoded(self, picture: Object) -> bytes:
        """Its data with all filters undone but the last, which is the picture's own format."""
        if not (outer := listed(picture.get("/Filter"))[:-1]):
            return picture.read_raw_bytes()
        with pikepdf.new() as scratch:
            return _read(Stream(scratch, picture.read_raw_bytes(), Filter=Array(outer)), "a picture in it")


def _check_font(font: Object) -> None:
    subject = f"its font {str(font.get('/BaseFont', ''))[1:64]!a}"
    described = next(iter(listed(font.get("/DescendantFonts"))), font)
    files = [entry(described, "/FontDescriptor", key) for key in ("/FontFile", "/FontFile2", "/FontFile3")]
    programs = [each for each in (*files, *values(font.get("/CharProcs"))) if isinstance(each, Stream)]
    for program in programs:
        _decoded_size(program, subject)
    # Its codes then number the glyphs of the missing font, and a substitute would show other letters.
    if not programs and entry(described, "/CIDSystemInfo", "/Ordering") == "Identity" and "/ToUnicode" not in font:
        raise damaged(f"{subject} is not embedded, and the file does not say which letters it has. Embed the font")


def _appearances(page: Object) -> Iterator[Object]:
    for annotation in listed(page.get("/Annots")):
        if isinstance(appearance := entry(annotation, "/AP", "/N"), Stream):
            yield appearance


def _components(picture: Object) -> int:
    """Of a pixel, at the least."""
    space = listed(picture.get("/ColorSpace"))
    if space[:1] == [Name.ICCBased]:
        return int(entry(space[-1], "/N") or 1)
    return _COMPONENTS.get(str(space[0]), 1) if space else 1


def _last_parameters(picture: Object) -> Object | None:
    parameters = listed(picture.get("/DecodeParms"))
    return parameters[-1] if parameters and isinstance(parameters[-1], Dictionary) else None


def _decoded_size(stream: Object, subject: str) -> int | None:
    """None for a picture's own format. qpdf would pass over a wrong checksum, and hold all the result in memory."""
    names = _filters(stream)
    if names[:1] in (["/FlateDecode"], ["/Fl"]):
        size = _inflated_size(stream.read_raw_bytes(), subject)
        return size if len(names) == 1 else None
    is_picture = any(name.startswith(("/DCT", "/JPX", "/JBIG2", "/CC")) for name in names)
    return None if is_picture else len(_read(stream, subject))


def _read(stream: Object, subject: str) -> bytes:
    try:
        return stream.read_bytes(pikepdf.StreamDecodeLevel.specialized)
    except (pikepdf.PdfError, RuntimeError):
        raise damaged(f"{subject} is damaged") from None


def _inflated_size(data: bytes, subject: str) -> int:
    if not data.strip():
        return 0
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
    if len(stated := inflater.unused_data[:4]) == 4 and int.from_bytes(stated) not in (checksum, 0):
        raise damaged(f"{subject} is damaged")
    return size


def _jpeg_height_place(data: bytes) -> int | None:
    place = len(_JPEG_START)
    while data.startswith(_JPEG_START) and (marker := _JPEG_MARKER.search(data, place)):
        if ord(marker[1]) in _FRAME_MARKERS:
            return marker.end() + 3  # past the length and the precision
        place = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    return None


def _is_whole_jpeg(data: bytes, height_place: int) -> bool:
    """Pillow hides libjpeg's warnings. At an eighth of the size, all the data is read and little is computed."""
    if not 0 < int.from_bytes(data[height_place : height_place + 2]) <= _MOST_JPEG_ROWS:
        return False
    try:
        colours = "CMYK" if simplejpeg.decode_jpeg_header(data)[2] in ("CMYK", "YCCK") else "GRAY"
        simplejpeg.decode_jpeg(data, colours, min_height=1, min_width=1, min_factor=8)
    except ValueError as error:
        return not _LOST_DATA.search(str(error))
    return True


def _check_jpeg_2000(data: bytes) -> None:
    """Decoding takes seconds, so it is tried only where the end marker is missing."""
    if _JPEG_END not in data[-_PADDING:]:
        try:
            Image.open(io.BytesIO(data), formats=["JPEG2000"]).load()
        except (OSError, ValueError, SyntaxError):
            raise damaged("a JPEG 2000 picture in it is damaged or cut short") from None


def _check_fax(data: bytes, parameters: Object | None, height: int) -> None:
    """Group 4, which scanners write, has no checksum. What shows is a run of zeros, and rows that were never coded."""
    if (entry(parameters, "/K") or 0) >= 0 or entry(parameters, "/EncodedByteAlign"):
        return
    coded, *after_zeros = data.rstrip(b"\0\r\n ").split(_NO_FAX_CODE, 1)
    if _FAX_END in f"{int.from_bytes(coded):b}":  # anything may follow it
        return
    # The end marker may be left out. If every row is there, what follows the data makes no difference.
    width = int(entry(parameters, "/Columns") or 1728)
    if after_zeros or len({_decode_fax(data + filler * height, width, height) for filler in _FAX_FILLERS}) > 1:
        raise damaged("a scan in it is damaged or cut short")


def _decode_fax(data: bytes, width: int, height: int) -> bytes:
    """Pillow decodes it only in a TIFF file."""
    tags = {256: width, 257: height, 259: 4, 262: 0, 273: 8, 279: len(data)}
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in tags)
    try:
        return Image.open(
            io.BytesIO(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory + bytes(4))
        ).tobytes()
    except OSError:
        raise damaged("a scan in it is damaged") from None
