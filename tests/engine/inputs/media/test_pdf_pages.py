"""A PDF's page is drawn whole, as from a clean file, or refused with the cause. It is never blank or short."""

import io
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.engine.inputs.media import pdfs
from tests.engine.inputs.media.files import quadrants, saved
from tests.engine.inputs.media.pdfs import QUADRANT_CONTENT, file_part, font, greys, pdf, stream
from tests.engine.inputs.shorthand import chat, refused, user
from vl_engine.config.input_settings import InputSettings
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media import pdf as pdf_module
from vl_engine.inputs.media.documents import open_document
from vl_engine.inputs.media.pdf_streams import UnreadableError
from vl_engine.inputs.media.pdf_structure import PdfStructure

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 112, 3), np.uint8))
JPEG, JPEG_2000 = saved(NOISE, "JPEG"), saved(NOISE, "JPEG2000")
PACKED = zlib.compress(QUADRANT_CONTENT.encode(), 0)
FIELD = "/FT/Tx/T(name)/V(Ada)/DA(/Helv 20 Tf 0 g)"
ACRO_FORM = "/AcroForm<</Fields[3 0 R]>>"


def drawn(data, number=1):
    document = open_document(data, InputSettings(), "file")
    [size] = document.page_sizes([number], 72, "file")
    return document.pixels(number, size, (255, 255, 255), "file")


def ink(data):
    return (drawn(data) < 128).any(-1).sum()


def scan(data, filters="/DCTDecode", size=(112, 56), box=(112, 56), **entries):
    picture = "/Subtype/Image/Width {}/Height {}/ColorSpace/DeviceRGB/BitsPerComponent 8/Filter".format(*size)
    content, resources = "{} 0 0 {} 0 0 cm /I Do".format(*box), "/Resources<</XObject<</I 3 0 R>>>>"
    return pdf(content, page=resources, box="0 0 {} {}".format(*box), more=[stream(data, picture + filters)], **entries)


def with_rows(rows):
    place = JPEG.index(b"\xff\xc0") + 5
    return JPEG[:place] + rows.to_bytes(2) + JPEG[place + 2 :]


def stamped(scanned):
    """With other ink, in as many bytes."""
    return scanned.replace(b"112 0 0 56 0 0 cm /I Do", b"0 0 9 9 re f      /I Do")


def inline(jpeg):
    return pdf(b"112 0 0 56 0 0 cm BI /W 112 /H 56 /BPC 8 /CS /RGB /F /DCT ID " + jpeg + b" EI ")


def packed_page(data, filters="/FlateDecode"):
    return pdf("", more=[stream(data, "/Filter" + filters)]).replace(b"/Contents 5 0 R", b"/Contents 3 0 R")


def annotated(entries, *more, subtype="Widget", catalog=""):
    annotation = f"<</Type/Annot/Subtype/{subtype}/F 4/Rect[6 8 106 48]{entries}>>"
    return pdf("", page="/Annots[3 0 R]", more=[annotation, *more], catalog=catalog)


def composite_text(codes, ordering, encoding, mode=0):
    glyphs = f"/BaseFont/STSong-Light/CIDSystemInfo<</Registry(Adobe)/Ordering({ordering})/Supplement 4>>"
    entries = f"/Encoding/{encoding}/DescendantFonts[<</Type/Font/Subtype/CIDFontType0{glyphs}>>]"
    resources = font("STSong-Light", entries).replace("/Type1", "/Type0")
    return pdf(f"BT {mode} Tr /F 30 Tf 10 10 Td <{codes}> Tj ET", page=resources)


def test_a_field_shows_its_value_though_the_file_has_lost_its_form():
    look = "/Subtype/Form/BBox[0 0 100 40]"
    clean = drawn(annotated(FIELD, catalog=ACRO_FORM))
    assert (clean < 128).any()
    for flawed in (
        annotated(FIELD),
        annotated("/Parent 4 0 R", f"<<{FIELD}/Kids[3 0 R]>>"),
        annotated(FIELD + "/AP<</N 4 0 R>>", stream("/Tx BMC EMC", look)),
        annotated(FIELD + "/AP<</N 4 0 R>>", stream("BT /F 9 Tf () Tj ET", look + font()), catalog=ACRO_FORM),
        annotated(FIELD + "/AP<</N 4 0 R>>", stream("1 g 0 0 100 40 re f", look), catalog=ACRO_FORM),
    ):
        assert np.array_equal(drawn(flawed), clean)
    own_look = FIELD + "/AP<</N 4 0 R>>", stream("BT /F 30 Tf 2 9 Td (Ada) Tj ET", look + font())
    assert np.array_equal(drawn(annotated(*own_look)), drawn(annotated(*own_look, catalog=ACRO_FORM)))
    assert ink(annotated("/FT/Btn/T(agreed)/V/Yes/AS/Yes/MK<</CA(4)>>/DA(/ZaDb 20 Tf 0 g)")) > 20


def test_a_mended_page_keeps_its_hidden_layers_hidden():
    layer = "/OCProperties<</OCGs[4 0 R]/D<</OFF[4 0 R]>>>>"
    page = "/Annots[3 0 R]/Resources<</Properties<</L 4 0 R>>>>"
    more = ["<</Subtype/Widget/FT/Tx/T(name)/Rect[0 0 9 9]>>", "<</Type/OCG/Name(draft)>>"]
    assert not ink(pdf("/OC /L BDC 0 0 112 56 re f EMC", page=page, more=more, catalog=layer))


@pytest.mark.parametrize(("subtype", "points"), [("Line", "/L"), ("PolyLine", "/Vertices"), ("Polygon", "/Vertices")])
def test_a_line_that_brings_no_appearance_is_drawn(subtype, points):
    page = drawn(annotated(f"{points}[6 28 106 28]/C[1 0 0]/BS<</W 4>>", subtype=subtype))
    assert page[28, 50].tolist() == [255, 0, 0] and page[20, 50].tolist() == [255, 255, 255]


def test_a_scan_whose_jpeg_states_a_wrong_height_or_lacks_its_end_marker_is_drawn_as_a_clean_one():
    clean = drawn(scan(JPEG))
    for data in (*map(with_rows, (65000, 65535, 100, 0)), JPEG[:-2], JPEG + bytes(100)):
        assert np.array_equal(drawn(scan(data)), clean)
    assert np.array_equal(drawn(scan(zlib.compress(with_rows(65000)), "[/FlateDecode/DCTDecode]")), clean)
    assert np.array_equal(drawn(scan(JPEG, size=(112, 28))), clean)  # here the PDF is wrong, and the JPEG whole


@pytest.mark.parametrize(("mode", "options"), [("CMYK", {}), ("L", {}), ("RGB", {"progressive": True})])
def test_other_kinds_of_jpeg_are_checked_too(mode, options):
    data = saved(NOISE.convert(mode), "JPEG", **options)
    assert ink(scan(data))
    with refused("JPEG picture in it is damaged"):
        drawn(scan(data[: len(data) * 2 // 3]))


def test_a_fax_is_drawn_without_its_end_marker_but_not_without_its_rows():
    file = saved(NOISE.convert("1"), "TIFF", compression="group4")
    tags = Image.open(io.BytesIO(file)).tag_v2
    data = file[tags[273][0] :][: tags[279][0]]

    def fax(data):
        entries = "/CCITTFaxDecode/DecodeParms<</K -1/Columns 112>>"
        return scan(data, entries).replace(b"/DeviceRGB/BitsPerComponent 8", b"/DeviceGray/BitsPerComponent 1")

    assert ink(fax(data)) and np.array_equal(drawn(fax(data[:-3])), drawn(fax(data)))
    for flawed in (data[: len(data) // 2], data[:400] + bytes(64) + data[464:]):
        with refused("a scan in it is damaged"):
            drawn(fax(flawed))


@pytest.mark.parametrize("stated", [0, 1, 2])
def test_every_page_is_read_whatever_the_count_says(stated):
    data = greys(3).replace(b"/Count 3", b"/Count %d" % stated)
    assert [item.page_count for item in chat(user(file_part(data))).media] == [3] * 3
    assert [drawn(data, number)[0, 0, 0] for number in (1, 2, 3)] == [1, 2, 3]


def test_a_missing_page_does_not_shift_the_checks_of_those_after_it():
    data = pdf("", "", "/I Do").replace(b"/Kids[3 0 R 5 0 R", b"/Kids[3 0 R 0 0 R")
    with refused("Page 2 of file is missing"):
        drawn(data, 2)
    with refused("Page 3 of file .* missing from the file"):
        drawn(data, 3)


def test_a_user_unit_scales_the_page():
    scaled = drawn(pdf(QUADRANT_CONTENT, page="/UserUnit 2"))
    assert np.array_equal(scaled, np.array(quadrants(224, 112)))


def test_a_small_page_is_drawn_large_enough_to_read_unless_dpi_is_given():
    small_scan = scan(saved(Image.new("RGB", (900, 1500)), "JPEG"), size=(900, 1500), box=(108, 180))
    for data, options, size in [
        (small_scan, {}, (900, 1500)),
        (small_scan, {"dpi": 144}, (216, 360)),
        (scan(JPEG, size=(4000, 2000)), {}, (1584, 792)),
        (pdf("BT /F 2 Tf (small print) Tj ET", page=font()), {}, (1584, 792)),
        (pdf("0 0 1 1 re f " * 200), {}, (1584, 792)),
        (pdf(QUADRANT_CONTENT), {}, (224, 112)),  # nothing in it is finer
        (pdf("", page=font(), box="0 0 420 595"), {}, (840, 1190)),  # A5 is not small
    ]:
        assert chat(user(file_part(data, **options))).media[0].original_size == size


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (packed_page(PACKED[:40]), "its content is cut short"),
        (packed_page(b"\xff" * 40), "its content is damaged"),
        (packed_page(PACKED.replace(b"re f", b"re x")), "its content is damaged"),  # it inflates, to a wrong checksum
        (packed_page(PACKED[:40].hex() + ">", "[/ASCIIHexDecode/FlateDecode]"), "its content is cut short"),
        (pdf(bytes(300)), "its content is damaged"),
        (pdf(QUADRANT_CONTENT + "\0" * 512 + QUADRANT_CONTENT), "its content is damaged"),
        (pdf(QUADRANT_CONTENT + "BT (cut in the mid"), "its content is damaged"),
        (inline(JPEG[:-900] + JPEG[-2:]), "JPEG picture in it is damaged"),
        (stamped(scan(JPEG_2000[:2000] + JPEG_2000[-2:], "/JPXDecode")), "JPEG 2000 picture in it is damaged"),
        (stamped(scan(JPEG_2000[:12] + b"junk" + JPEG_2000[-2:], "/JPXDecode")), "JPEG 2000 picture in it is damaged"),
        (stamped(scan(JPEG)).replace(b"/DeviceRGB", b"/Undefined"), "unknown colour space 'Undefined'"),
        (pdf("0 0 1 1 re f " * 99 + "/I Do " + "0 0 1 1 re f " * 99), "a picture .* is missing"),
        (
            pdf(
                "/G gs " + QUADRANT_CONTENT,
                page="/Resources<</ExtGState<</G<</SMask<</S/Luminosity/G 3 0 R>>>>>>>>",
                more=[stream("garbage!", "/Subtype/Form/BBox[0 0 112 56]/Filter/FlateDecode")],
            ),
            "a part of its content is (damaged|cut short)",
        ),
        (pdf("(" + QUADRANT_CONTENT), "its content is damaged"),
        (pdf("").replace(b"/Contents 4", b"/Contents 9"), "its content is missing"),
        (scan(JPEG).replace(b"/I 3 0 R", b"/I 9 0 R"), "a picture .* is missing"),
        (scan(JPEG[: len(JPEG) // 2]), "JPEG picture in it is damaged"),
        (scan(b"junk" * 50), "JPEG picture in it is damaged"),
        (scan(JPEG_2000[:2000], "/JPXDecode"), "JPEG 2000 picture in it is damaged"),
        (scan(b"junk" * 50, "/JBIG2Decode"), "a picture in it is damaged"),
        (scan(zlib.compress(bytes(3 * 112 * 28)), "/FlateDecode"), "a picture in it is cut short"),
        (composite_text("00240025", "Identity", "Identity-H"), "font 'STSong-Light' is not embedded"),
        (
            pdf("/X Do", page="/Resources<</XObject<</X 3 0 R>>>>", more=[stream("/I Do", "/Subtype/Form")]),
            "a picture .* is missing",
        ),
        (
            pdf(
                "BT /F 9 Tf (a) Tj ET",
                page=font("Own", "/FontDescriptor<</FontFile 3 0 R>>"),
                more=[stream(PACKED[:40], "/Filter/FlateDecode")],
            ),
            "its font 'Own' is cut short",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_page_that_cannot_be_drawn_whole_is_refused_with_the_cause(data, cause):
    with refused(f"Page 1 of file cannot be drawn whole: .*{cause}"):
        drawn(data)


def test_flaws_that_lose_nothing_are_forgiven():
    flusher = zlib.compressobj()
    unended = flusher.compress(QUADRANT_CONTENT.encode()) + flusher.flush(zlib.Z_SYNC_FLUSH)
    unused_junk = {"page": "/Resources<</XObject<</I 3 0 R>>>>", "more": [stream("junk", "/Filter/FlateDecode")]}
    for data in (
        *map(packed_page, (PACKED[:-4], PACKED[:-4] + b"1234", PACKED[:-2] + b"\r\n", unended)),
        pdf(QUADRANT_CONTENT, **unused_junk),
        pdf(QUADRANT_CONTENT + "("),
        pdf(QUADRANT_CONTENT + "\0" * 512),
    ):
        assert np.array_equal(drawn(data), drawn(pdf(QUADRANT_CONTENT)))
    assert not ink(pdf("").replace(b"/Contents 4 0 R", b"/Contents  null"))
    assert np.array_equal(drawn(inline(JPEG)), drawn(scan(JPEG)))
    assert ink(scan(JPEG_2000, "/JPXDecode"))


@pytest.mark.parametrize("flags", [2, 32], ids=["Hidden", "NoView"])
def test_an_annotation_that_is_not_shown_may_be_broken(flags):
    data = annotated(FIELD + "/AP<</N 4 0 R>>", stream("/Lost Do", "/BBox[0 0 9 9]"))
    assert not ink(data.replace(b"/F 4/", b"/F %d/" % flags))
    with refused("is missing from the file"):
        drawn(data)


def test_a_form_may_draw_what_only_its_page_lists():
    forms = [("/B Do", "/Resources<</ProcSet[/PDF]>>"), (QUADRANT_CONTENT, "")]
    more = [stream(content, "/Subtype/Form/BBox[0 0 112 56]" + entries) for content, entries in forms]
    data = pdf("/A Do", page="/Resources<</XObject<</A 3 0 R/B 4 0 R>>>>", more=more)
    assert np.array_equal(drawn(data), drawn(pdf(QUADRANT_CONTENT)))


def test_a_font_with_unknown_letters_is_refused_only_where_it_shows_some():
    glyphs = "/Subtype/CIDFontType2/BaseFont/Arial/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>"
    resources = font("Arial", f"/Encoding/Identity-H/DescendantFonts[<<{glyphs}>>]").replace("/Type1", "/Type0")
    for text in ("", "[<0003> 9 <0003>] TJ", "3 Tr <0024> Tj"):
        assert ink(pdf(f"{QUADRANT_CONTENT} BT /F 9 Tf {text} ET", page=resources))
    with refused("font 'Arial' is not embedded"):
        drawn(pdf("/F 9 Tf q 3 Tr Q BT <0024> Tj ET", page=resources))


def test_a_field_whose_letters_are_outlines_needs_no_font():
    look = stream("0 0 9 9 re f", "/Subtype/Form/BBox[0 0 100 40]")
    assert ink(annotated(FIELD.replace("(Ada)", "<FEFF4E2D>") + "/AP<</N 4 0 R>>", look, catalog=ACRO_FORM)) == 81


@pytest.mark.skipif(not any(Path("/usr/share/fonts").rglob("DejaVuSans.ttf")), reason="needs fonts-dejavu-core")
@pytest.mark.parametrize("form", [ACRO_FORM, ACRO_FORM.replace("<<", "<</NeedAppearances true"), ""])
@pytest.mark.parametrize("flags", [0, 4096], ids=["line", "multiline"])
def test_a_field_shows_vietnamese_letters(form, flags):
    def filled(value):
        return annotated(FIELD.replace("(Ada)", f"<FEFF{value.encode('utf-16-be').hex()}>/Ff {flags}"), catalog=form)

    assert ink(filled("Nguyễn")) > ink(filled("Nguyẽn")) > ink(filled("ễ")) > 20


def test_a_file_that_is_opened_anew_has_the_same_pages():
    data = pdf("/X Do", "/Lost Do", more=[stream(QUADRANT_CONTENT, "/Subtype/Form/BBox[0 0 112 56]")])
    data = data.replace(b"/Count 2", b"/Count 1/Resources<</XObject<</X 3 0 R>>>>")
    data = data.replace(b"/Kids[4 0 R", b"/Kids[4 0 R <</Type/Page/MediaBox[0 0 9 9]>>")  # a page with no number
    structure = PdfStructure(io.BytesIO(data), PdfStructure(io.BytesIO(data)).page_ids)
    assert len(structure) == 3 and structure.check(0) == structure.check(1)
    with pytest.raises(UnreadableError, match="is missing"):
        structure.check(2)


@pytest.mark.parametrize(
    ("data", "letter"),
    [
        (composite_text("4E2D", "GB1", "UniGB-UCS2-H"), "4E2D"),
        (pdf("BT /F 30 Tf 10 10 Td (A) Tj ET", page=font(entries="/Encoding<</Differences[65/ccaron]>>")), "010D"),
        (annotated(FIELD.replace("(Ada)", "<FEFF4E2D>"), catalog=ACRO_FORM), "4E2D"),
    ],
    ids=["Chinese", "Czech", "field"],
)
def test_a_letter_whose_font_is_not_embedded_is_drawn_or_else_named(data, letter):
    """Which of the two depends on the machine's fonts."""
    try:
        outcome = ink(data) > 20
    except RequestError as error:
        outcome = "Page 1 of file" in str(error) and f"U+{letter}" in str(error)
    assert outcome


def test_hidden_text_and_glyphs_that_are_drawings_need_no_font():
    assert not ink(composite_text("4E2D", "GB1", "UniGB-UCS2-H", mode=3))
    entries = (
        "/FontBBox[0 0 1 1]/FontMatrix[1 0 0 1 0 0]/FirstChar 65/LastChar 65/Widths[1]"
        "/Encoding<</Differences[65/alpha]>>/CharProcs<</alpha 3 0 R>>/ToUnicode 4 0 R"
    )
    more = [stream("1 0 0 0 1 1 d1 0 0 1 1 re f"), stream("1 beginbfchar <41> <03B1> endbfchar")]
    assert ink(pdf("BT /F 20 Tf 9 9 Td (A) Tj ET", page=font("Own", entries).replace("/Type1", "/Type3"), more=more))


def test_the_text_layer_says_how_its_words_lie():
    data = pdfs.text_page(
        "A line that is full wraps, and one that ends in a hy-",
        "phen is joined to the next, whatever its length may be",
        "in letters.",
        ("Boats", 50, 650),
        ("40", 200, 650),
    )
    assert open_document(data, InputSettings(), "file").text_layers([1]) == [
        "A line that is full wraps, and one that ends in a hy\vphen is joined to the next, whatever its length may be"
        "\rin letters.\nBoats\t40"
    ]
    assert open_document(data, EngineSettings(model="any", enable_speculation=False), "file").text_layers([1]) == [""]


def test_a_huge_text_layer_is_cut_and_a_slow_one_is_given_up_once(monkeypatch):
    huge = pdfs.text_page(*((f"word {number} " * 8, 50, number % 700) for number in range(600)))
    [text] = open_document(huge, InputSettings(), "file").text_layers([1])
    assert 10_000 < len(text) <= 2**14

    monkeypatch.setattr(pdf_module, "_TEXT_LIMIT_S", 0.05)
    slow = open_document(pdfs.endless() + b"% in no cache yet", InputSettings(), "file")
    assert slow.text_layers([2]) == [""]
    monkeypatch.setattr(pdf_module.Pdf, "_call", lambda *_, **__: pytest.fail("read again"))
    assert slow.text_layers([2]) == [""]
