"""Mends image files that viewers show and Pillow refuses, as long as every pixel is there."""

import contextlib
import re
import zlib
from collections.abc import Iterator

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")
_MAX_TEXT_BYTES = 2**20  # Pillow refuses a chunk that inflates to more
_MAX_CHUNKS = 100_000  # they are walked in Python; libpng writes 16,000 for a file of 128 MiB
_MAX_TEXT_CHUNKS = 8  # of those that may hold an orientation

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd8]")
_JPEG_END = b"\xff\xd9"
_RESTARTS = [bytes((0xFF, code)) for code in range(0xD0, 0xD8)]  # they come in turn
_MAX_SEGMENTS = 10_000
_LEAST_GIF_PIECE = 32  # bytes, on average in a large file; they are walked in Python, and encoders write 255


def repaired(data: bytes) -> bytes:
    """The file, with what needs no decoding put right."""
    if data.startswith(_PNG_SIGNATURE):
        return _bare_png(data)
    if data.startswith(b"RIFF") and len(data) % 2:
        return _padded_webp(data)
    if data.startswith(b"BM"):
        return _padded_bmp(data)
    return data


def ended_jpegs(data: bytes) -> Iterator[bytes]:
    """Several ways to end a JPEG that has all its scans but no end marker, and none for any other.

    A decoder makes up the pixels of a scan that stops early, and does not say so. These endings give it different
    bits to make them from, after a restart marker too, so the file is whole if all give the same picture.
    """
    if _lacks_only_an_end(data):
        last_scan = data.rfind(b"\xff\xda")
        restart = _RESTARTS[sum(data.count(marker, last_scan) for marker in _RESTARTS) % len(_RESTARTS)]
        for first in (0, 0x55, 0xAA, 0xE3):
            bits = bytes(first * 167**power % 251 for power in range(64))
            yield data.removesuffix(b"\xff") + bits + restart + bits + _JPEG_END


def _lacks_only_an_end(jpeg: bytes) -> bool:
    """Whether no end marker follows, and the scans bring each coefficient of each component to its last bit."""
    missing: set[tuple[int, int]] | None = None
    position = 2
    for _ in range(_MAX_SEGMENTS):
        if not (found := _JPEG_MARKER.search(jpeg, position)):
            return missing == set()
        if found[0] == _JPEG_END:
            return False
        position = found.end() + max(int.from_bytes(jpeg[found.end() : found.end() + 2]), 2)
        kind, segment = found[0][1], jpeg[found.end() + 2 : position]
        if position > len(jpeg):
            return False
        if kind in (0xC0, 0xC1, 0xC2):  # the frame's header
            missing = {(component, index) for component in segment[6:18:3] for index in range(64)}
        elif kind == 0xDA and missing and len(segment) > 3 and not segment[-1] & 0x0F:  # a scan's header
            indices = range(segment[-3], segment[-2] + 1)
            missing -= {(component, index) for component in segment[1:-3:2][:4] for index in indices}
    return False


def _bare_png(png: bytes) -> bytes:
    """Without the chunks that say nothing of how the pixels are shown: Pillow refuses a bad or huge one."""
    kept, texts, end, has_profile = [memoryview(png)[:8]], 0, 8, False
    for kind, chunk in _png_chunks(png):
        end += len(chunk)
        if (
            kind in _PNG_PIXEL_CHUNKS
            or kind == b"IEND"
            or (kind in (b"eXIf", b"cICP", b"gAMA") and _has_its_checksum(chunk))
        ):
            kept.append(chunk)
        elif kind == b"iCCP" and not has_profile:
            has_profile = True
            if _has_its_checksum(chunk) and _is_short_profile(bytes(chunk[8:-4])):
                kept.append(chunk)
        elif kind in _PNG_TEXT_CHUNKS and bytes(chunk[8:40]).startswith(_ORIENTATION_KEYWORDS):
            texts += 1
            if texts <= _MAX_TEXT_CHUNKS and _has_its_checksum(chunk) and _is_short_text(kind, bytes(chunk[8:-4])):
                kept.append(chunk)
    kept.append(memoryview(png)[end:])
    return png if sum(map(len, kept)) == len(png) else b"".join(kept)


def _png_chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The type and all the bytes of each chunk. The last may be cut short."""
    view, start = memoryview(png), 8
    for _ in range(_MAX_CHUNKS):
        kind, end = png[start + 4 : start + 8], start + 12 + int.from_bytes(png[start : start + 4])
        if len(kind) < 4:
            return
        yield kind, view[start:end]
        if kind == b"IEND":
            return
        start = end


def _has_its_checksum(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def _is_short_profile(body: bytes) -> bool:
    """A profile is packed as a compressed text is, by the one method that there is."""
    return body.partition(b"\0")[2].startswith(b"\0") and _is_short_text(b"zTXt", body)


def _is_short_text(kind: bytes, body: bytes) -> bool:
    rest = body.partition(b"\0")[2]  # past the keyword
    if kind == b"tEXt" or (kind == b"iTXt" and rest[:1] == b"\0"):
        return len(rest) < 4 * _MAX_TEXT_BYTES
    packed = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    try:
        return len(zlib.decompressobj().decompress(packed, _MAX_TEXT_BYTES)) < _MAX_TEXT_BYTES
    except zlib.error:
        return False


def _padded_webp(webp: bytes) -> bytes:
    """Some writers leave out the byte that pads a last chunk of odd length."""
    start = 12
    for _ in range(_MAX_CHUNKS):
        end = start + 8 + int.from_bytes(webp[start + 4 : start + 8], "little")
        if end >= len(webp):
            break
        start = end + end % 2
    return b"RIFF" + (len(webp) - 7).to_bytes(4, "little") + webp[8:] + b"\0" if end == len(webp) else webp


def _padded_bmp(bmp: bytes) -> bytes:
    """Some writers leave out the bytes that pad the last row."""

    def field(offset: int, size: int = 4) -> int:
        return abs(int.from_bytes(bmp[offset : offset + size], "little", signed=True))

    row = -(-field(18) * field(28, 2) // 8)
    padding = -row % 4
    lacking = field(10) + (row + padding) * field(22) - len(bmp)
    return bmp + bytes(lacking) if field(14) >= 40 and field(30) in (0, 3) and 0 < lacking <= padding else bmp


def ends_after_a_frame(gif: bytes) -> bool:
    """Whether a GIF's last packet, which is a frame and all that follows it, stops where a frame or the file may."""
    whole = False
    try:
        for block in _gif_blocks(gif):
            if block[0] not in b"!,":
                return whole or block[0] == ord(";")
            whole = block[0] == ord(",") or (whole and block != b"!\xf9")  # that extension announces another frame
    except (IndexError, ValueError):
        return False
    return whole


def count_gif_frames(gif: bytes) -> int:
    """One that is cut short counts too. Raises ValueError for a file of needlessly many pieces."""
    count = 0
    with contextlib.suppress(IndexError):
        for block in _gif_blocks(gif):
            count += block[0] == ord(",")
    return count


def _gif_blocks(gif: bytes) -> Iterator[bytes]:
    """The first two bytes of each frame, extension or stray byte, up to the trailer. Raises IndexError inside one."""
    position = 13 + _palette_bytes(gif[10]) if gif.startswith(b"GIF8") else 0
    in_block = False
    for _ in range(_MAX_CHUNKS + len(gif) // _LEAST_GIF_PIECE):
        if in_block:
            in_block, position = gif[position] > 0, position + gif[position] + 1
            continue
        if not (block := gif[position : position + 2]):
            return
        yield block
        if block[0] == ord(";"):
            return
        in_block = block[0] in b"!,"
        position += 11 + _palette_bytes(gif[position + 9]) if block[0] == ord(",") else 1 + in_block
    raise ValueError("too many pieces")


def _palette_bytes(flags: int) -> int:
    return 3 * 2 ** ((flags & 7) + 1) if flags & 0x80 else 0
