"""Writes the PDFs and TIFFs of the tests, object by object."""

import hashlib
import struct
import zlib

from tests.engine.inputs.media.files import QUADRANTS, saved
from tests.engine.inputs.shorthand import as_url
from vl_engine.demo.drawings import pdf_file

# A page of 112 by 56 points, which looks like `files.quadrants`.
QUADRANT_CONTENT = "".join(
    "{:.4f} {:.4f} {:.4f} rg {} {} 56 28 re f\n".format(*QUADRANTS[row, column] / 255, 56 * column, 28 - 28 * row)
    for row in (0, 1)
    for column in (0, 1)
)


def stream(content, entries=""):
    content = content.encode() if isinstance(content, str) else content
    return b"<<%s/Length %d>>\nstream\n%s\nendstream" % (entries.encode(), len(content), content)


def pdf(*contents, page="", box="0 0 112 56", catalog="", more=(), trailer=b""):
    """A page for each content. `page` and `catalog` are further entries, and `more` are objects from number 3 on."""
    first = 3 + len(more)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(contents)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", f"<</Type/Pages/Kids[{kids}]/Count {len(contents)}>>", *more]
    for content in contents:
        objects += [f"<</Type/Page/Parent 2 0 R/MediaBox[{box}]/Contents {len(objects) + 2} 0 R{page}>>"]
        objects += [stream(content)]
    return pdf_file([each.encode() if isinstance(each, str) else each for each in objects], trailer)


def greys(count):
    """Page n is all of the grey level n."""
    return pdf(*(f"{number / 255:.5f} g 0 0 112 56 re f" for number in range(1, count + 1)))


def endless():
    """Its second page draws a form that draws the next one ten times, and so on, twelve deep."""
    form = "/Type/XObject/Subtype/Form/BBox[0 0 112 56]/Resources<</XObject<</F {} 0 R>>>>"
    forms = [stream("/F Do " * 10, form.format(4 + depth)) for depth in range(12)]
    forms.append(stream("0 0 9 9 re f", "/Type/XObject/Subtype/Form/BBox[0 0 112 56]"))
    return pdf(QUADRANT_CONTENT, "/F Do", page="/Resources<</XObject<</F 3 0 R>>>>", more=forms)


def inflating(size):
    """The content of its page is `size` spaces."""
    packer = zlib.compressobj(1)
    packed = b"".join(packer.compress(b" " * 2**20) for _ in range(size // 2**20)) + packer.flush()
    return pdf("", more=[stream(packed, "/Filter/FlateDecode")]).replace(b"/Contents 5 0 R", b"/Contents 3 0 R")


def encrypted(password):
    """A page of quadrants under 40-bit RC4, which forbids printing and copying. An empty password opens it."""
    padding = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")
    owner, identifier = bytes(range(32)), b"0123456789abcdef"
    key = hashlib.md5((password + padding)[:32] + owner + struct.pack("<i", -64) + identifier).digest()[:5]
    content = _rc4(hashlib.md5(key + b"\5\0\0\0\0").digest()[:10], QUADRANT_CONTENT.encode())  # object 5's key
    handler = f"<</Filter/Standard/V 1/R 2/P -64/O<{owner.hex()}>/U<{_rc4(key, padding).hex()}>>>"
    return pdf(content, more=[handler], trailer=b"/Encrypt 3 0 R/ID[(%s)(%s)]" % (identifier, identifier))


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    output, j = [], 0
    for position, byte in enumerate(data, 1):
        i = position % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        output.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(output)


def tiff(*pages, **options):
    return saved(pages[0], "TIFF", save_all=True, append_images=pages[1:], **options)


def file_part(source, **options):
    if isinstance(source, bytes):
        return {"type": "file", "file": {"filename": "report.pdf", "file_data": as_url(source), **options}}
    return {"type": "file", "file": {"file_url": source, **options}}


def font(name="Helvetica", entries=""):
    return f"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/{name}{entries}>>>>>>"


def text_page(*lines, hidden=False):
    """A US Letter page in 10-point Courier. A line is its text, or that with its left edge and its height."""
    placed = (line if isinstance(line, tuple) else (line, 50, 740 - 12 * row) for row, line in enumerate(lines))
    shown = "".join(f"1 0 0 1 {x} {y} Tm ({text}) Tj " for text, x, y in placed)
    return pdf(f"BT /F 10 Tf {3 * hidden} Tr {shown}ET", box="0 0 612 792", page=font("Courier"))
