"""Checks that a picture in a PDF can be decoded whole, and corrects a JPEG that PDFium would draw wrongly."""

import io
import re
import struct
from decimal import Decimal

import simplejpeg
from pikepdf import Dictionary, Name, Object
from PIL import Image

from vl_engine.inputs.media.pdf_streams import check_stream, damaged, encoded, entry, filters, listed
from vl_engine.inputs.media.repair import ended_jpegs

_SUBJECT = "a picture in it"
_COLOUR_SPACES = re.compile(r"/(Device(Gray|RGB|CMYK|N)|G|RGB|CMYK|I|Indexed|Cal(Gray|RGB)|Lab|ICCBased|Separation)")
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
_CODESTREAM_START, _TILE_PART = b"\xff\x4f\xff\x51", b"\xff\x90"


def check_picture(picture: Object, named_spaces: Object | None) -> bool:
    """Whether it has corrected the picture, in place. Raises UnreadableError."""
    size, last = check_stream(picture, _SUBJECT).size, "".join(filters(picture)[-1:])
    width, height = picture.get("/Width"), picture.get("/Height")
    if not isinstance(width, int | Decimal) or not isinstance(height, int | Decimal):
        raise damaged("a picture in it has no size")
    if not picture.get("/ImageMask"):
        _check_colour_space(picture.get("/ColorSpace"), named_spaces)
    if last in ("/DCTDecode", "/DCT"):
        return _check_jpeg(picture, int(height))
    if last == "/JPXDecode":
        _check_jpeg_2000(encoded(picture, -1, _SUBJECT))
    elif last in ("/CCITTFaxDecode", "/CCF"):
        _check_fax(encoded(picture, -1, _SUBJECT), _last_parameters(picture), int(height))
    elif size is not None:
        bits = int(picture.get("/BitsPerComponent", 1)) * _components(picture)
        if 8 * size < width * (height - 1) * bits:
            raise damaged("a picture in it is cut short")
    return False


def _check_colour_space(space: Object | None, named_spaces: Object | None) -> None:
    family, base, *_ = *listed(space), None, None
    if not isinstance(family, Name):
        return
    if not _COLOUR_SPACES.fullmatch(str(family)) and entry(named_spaces, str(family)) is None:
        raise damaged(f"a picture in it has the unknown colour space {str(family)[1:64]!a}")
    if family == Name.Indexed and isinstance(base, Name):
        _check_colour_space(base, named_spaces)


def _check_jpeg(picture: Object, height: int) -> bool:
    stored = encoded(picture, -1, _SUBJECT)
    data = stored[max(stored.find(_JPEG_START), 0) :]
    if any(ended_jpegs(data)):  # it lacks only its end marker
        data += _JPEG_END
    if (place := _jpeg_height_place(data)) is None:
        raise damaged(_DAMAGED_JPEG)
    if not _is_whole_jpeg(data, place):
        # A scanner writes the header before it knows the sheet's length. The PDF's own height is the true one.
        data = data[:place] + (height % 2**16).to_bytes(2) + data[place + 2 :]
        if not _is_whole_jpeg(data, place):
            raise damaged(_DAMAGED_JPEG)
    if data != stored:
        picture.write(data, filter=Name.DCTDecode, decode_parms=_last_parameters(picture))
    if lacks_colours := data[place + 4 : place + 5] == b"\1" and _components(picture) > 1:  # PDFium would leave it out
        picture.ColorSpace = Name.DeviceGray
    return lacks_colours or data != stored


def _components(picture: Object) -> int:
    """Of a pixel, at the least."""
    space = listed(picture.get("/ColorSpace"))
    if space[:1] == [Name.ICCBased]:
        return int(entry(space[-1], "/N") or 1)
    return _COMPONENTS.get(str(space[0]), 1) if space else 1


def _last_parameters(picture: Object) -> Dictionary | None:
    parameters = listed(picture.get("/DecodeParms"))
    return parameters[-1] if parameters and isinstance(parameters[-1], Dictionary) else None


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
    """Decoding takes seconds, so it is tried only where the parts of the file do not add up."""
    if not _has_all_tile_parts(data):
        try:
            Image.open(io.BytesIO(data), formats=["JPEG2000"]).load()
        except (OSError, ValueError, SyntaxError):
            raise damaged("a JPEG 2000 picture in it is damaged or cut short") from None


def _has_all_tile_parts(data: bytes) -> bool:
    """Whether the stated lengths lead from the codestream's start, past a tile, to its end marker."""
    if (place := data.find(_CODESTREAM_START)) < 0:
        return False
    place, has_tile = place + 2, False
    while data.startswith(b"\xff", place) and not data.startswith(_JPEG_END, place):
        if not data.startswith(_TILE_PART, place):
            place += 2 + int.from_bytes(data[place + 2 : place + 4])
        elif length := int.from_bytes(data[place + 6 : place + 10]):
            place, has_tile = place + length, True
        else:  # the last one need not state its length
            return _JPEG_END in data[-_PADDING:]
    return has_tile and data.startswith(_JPEG_END, place)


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
