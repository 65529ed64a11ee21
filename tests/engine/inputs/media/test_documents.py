"""PDFs and TIFFs of several pages: how they are given, what their pages look like, and what is refused."""

import asyncio
import base64
import hashlib
import io
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, TiffImagePlugin

from tests.engine.inputs.media import pdfs
from tests.engine.inputs.media.files import QUADRANTS, quadrant_colours, quadrants, saved
from tests.engine.inputs.media.pdfs import QUADRANT_CONTENT, file_part, greys, pdf, stream, tiff
from tests.engine.inputs.shorthand import as_url, builder, chat, default_builder, image_part, opened, refused, user
from vl_engine.config.input_settings import InputSettings
from vl_engine.frontend.regions import find_regions
from vl_engine.inputs.children import pool_of
from vl_engine.inputs.media import documents
from vl_engine.inputs.media.documents import file_kind, open_document, pages_within, render_page
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.inputs.media.pdf import _RENDERER, Pdf

GREYS = greys(5)
GREY_TIFF = tiff(*(Image.new("L", (112, 56), number) for number in range(1, 6)))
FIELD = "messages[0].content[0].file.file_data"


def pages(part, using=None, **options):
    return chat(user(part), using, **options).media


def levels(media):
    return [int(item.source.load().float().mean().round()) for item in media]


def drawn(data, **options):
    """The first page, as [3, height, width]."""
    return pages(file_part(data, **options))[0].source.load()[0]


@pytest.mark.parametrize("data", [GREYS, GREY_TIFF], ids=["pdf", "tiff"])
def test_every_way_to_give_a_document_gives_all_its_pages(data, site, tmp_path):
    (path := tmp_path / "scan 1.bin").write_bytes(data)
    site.files["/scan"] = data
    served = builder(allow_private_media_urls=True, allowed_local_media_path=str(tmp_path))
    expected = chat(user(file_part(data)))
    assert [(item.page, item.page_count) for item in expected.media] == [(number, 5) for number in range(1, 6)]
    assert levels(expected.media) == [1, 2, 3, 4, 5]
    for part, using in [
        ({"type": "file", "file": {"file_data": base64.b64encode(data).decode(), "file_id": None}}, served),
        ({"type": "file", "file_data": as_url(data, "application/pdf")}, served),
        (file_part(f"{site.url}/scan"), served),
        (file_part(path.as_uri()), served),
        (image_part(data, pages="all"), served),
        ({"type": "file", "file": path}, builder(trusted=True)),
        ({"file": data}, served),
        ({"type": "file", "file": open_document(path, InputSettings(), "scan")}, served),
    ]:
        prompt = chat(user(part), using)
        assert prompt.token_ids == expected.token_ids
        assert [item.key for item in prompt.media] == [item.key for item in expected.media]
        assert levels(prompt.media[-1:]) == [5]


def test_as_an_image_a_pdf_or_a_tiff_gives_every_page():
    assert len(pages(image_part(GREYS))) == 5
    scans = pages(image_part(GREY_TIFF))
    assert [(each.page, each.page_count) for each in scans] == [(number, 5) for number in range(1, 6)]
    assert levels(scans) == [1, 2, 3, 4, 5]
    assert pages(image_part(saved(quadrants(), "TIFF")))[0].page is None
    [picture] = pages(file_part(saved(quadrants())))
    assert picture.page is None and picture.key == pages(image_part(saved(quadrants())))[0].key


def test_a_pil_image_of_a_tiff_is_the_page_that_it_shows():
    with Image.open(io.BytesIO(GREY_TIFF)) as image:
        image.seek(2)
        image.putpixel((0, 0), 200)
        [shown] = pages({"image": image})
        assert (shown.page, shown.page_count, levels([shown]), image.getpixel((0, 0))) == (3, 5, [3], 200)
        with refused("not a PIL image"):
            pages({"file": image})
    with Image.open(io.BytesIO(saved(quadrants()))) as unread:
        pass
    with refused("closed before it was read"):
        pages({"image": unread})


def test_copies_on_disk_share_their_pages_keys_but_do_not_stand_in_for_each_other(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(GREYS)
    first, second = chat(user(*({"file": tmp_path / name, "pages": 1} for name in "ab")), builder(trusted=True)).media
    assert first.key == second.key and first.document_key != second.document_key


def test_pages_stand_in_the_prompt_as_that_many_images_do():
    blank = image_part(saved(Image.new("RGB", (224, 112))))
    numbered = {"chat_template_kwargs": {"add_vision_id": True}}
    given = chat(user("a", file_part(GREYS, pages="2-3"), "b", blank) + user(file_part(greys(3))), **numbered)
    assert given.token_ids == chat(user("a", blank, blank, "b", blank) + user(*[blank] * 3), **numbered).token_ids
    assert [item.page for item in given.media] == [2, 3, None, 1, 2, 3]
    box = '{"bbox_2d": [0, 0, 112, 56]}'
    assert [region.page for region in find_regions(box, given, opened()[0].family, [1, 2])] == [3, None]


def test_a_raw_prompt_has_a_placeholder_for_each_file_or_for_each_page():
    def build(placeholders, data, **options):
        text = "<|vision_start|><|image_pad|><|vision_end|>" * placeholders + "Read."
        raw = default_builder().read_prompt(text, multi_modal_data={"image": data}, mm_processor_kwargs=options)
        return asyncio.run(default_builder().build(raw))

    assert build(1, GREYS).token_ids == build(5, GREYS).token_ids
    assert levels(build(2, [GREYS, GREY_TIFF], pages=[4, 2]).media) == [4, 2, 4, 2]
    with refused("3 .*5"):
        build(3, GREYS)
    with refused("not a PIL image"):
        build(1, Image.open(io.BytesIO(GREY_TIFF)), pages="all")


@pytest.mark.parametrize(
    ("asked", "numbers"),
    [(3, [3]), ("4-", [4, 5]), (" 1 - 2, 5", [1, 2, 5]), ([5, "1-2"], [5, 1, 2]), (range(2, 4), [2, 3])],
)
def test_pages_chooses_and_orders_them(asked, numbers):
    assert levels(pages(file_part(GREYS, pages=asked))) == numbers
    assert levels(pages(file_part(GREY_TIFF), mm_processor_kwargs={"pages": asked})) == numbers


def test_pages_that_are_misspelt_or_missing_are_refused():
    for asked in (0, -1, "3-2", "1,,2", "", [], 1.5, True, {"a": 1}, [[1]], "first", "1" * 5000):
        with refused("counted from 1", FIELD):
            pages(file_part(GREYS, pages=asked))
    for data, asked, message in [(GREYS, "4-9", "5 page.*page 9"), (GREY_TIFF, "6-", "5 page.*page 6")]:
        with refused(message, FIELD):
            pages(file_part(data, pages=asked))
    with refused("1 page.*page 2"):
        pages(image_part(saved(quadrants()), pages=2))
    assert pages_within("4-999999999,2,9-,4", 5) == [2, 4, 5]


def test_a_page_is_drawn_once_at_the_size_that_the_model_needs(monkeypatch):
    sizes, render = [], Pdf.render
    monkeypatch.setattr(Pdf, "render", lambda *arguments: sizes.append(arguments[2]) or render(*arguments))
    for box, options, original, resized in [
        ("0 0 612 792", {}, (1224, 1584), (1232, 1596)),
        ("0 0 612 792", {"dpi": 72}, (612, 792), (616, 784)),
        ("0 0 612 792", {"detail": "low"}, (1224, 1584), (448, 560)),
        ("0 0 14400 14400", {"max_pixels": 280**2}, (28800, 28800), (280, 280)),  # far past max_image_pixels
    ]:
        [page] = pages(file_part(pdf("", box=box), **options), builder(mm_processor_kwargs={"max_pixels": 4 * 10**6}))
        assert page.original_size == original and not sizes
        assert page.source.load().shape == (1, 3, resized[1], resized[0]) and sizes.pop() == resized


def test_each_page_has_a_key_that_follows_its_pixels_and_the_salt():
    keys = [item.key for item in pages(file_part(GREYS))]
    assert len(set(keys)) == 5 and pages(file_part(GREYS, pages=4))[0].key == keys[3]
    for other in (
        pages(file_part(GREYS, dpi=72)),
        pages(file_part(greys(6))),
        pages(file_part(GREYS), cache_salt="x"),
        pages(file_part(GREYS), tenant="y"),
    ):
        assert not {item.key for item in other} & set(keys)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_page_is_cropped_and_then_rotated(degrees):
    moved = "0 g 0 0 400 400 re f 1 0 0 1 30 50 cm\n" + QUADRANT_CONTENT
    page = drawn(pdf(moved, box="-20 -20 400 400", page=f"/CropBox[30 50 142 106]/Rotate {degrees}"))
    expected = np.rot90(np.array(quadrants(224, 112)), -degrees // 90)
    assert np.array_equal(page.permute(1, 2, 0), expected)


@pytest.mark.parametrize("mode", ["RGB", "P", "1"])
def test_a_scanned_page_shows_its_picture(mode):
    scan = quadrants(448, 224).convert(mode, dither=Image.Dither.NONE)
    expected = quadrant_colours(torch.from_numpy(np.array(scan.convert("RGB"))).permute(2, 0, 1))
    assert np.abs(quadrant_colours(drawn(saved(scan, "PDF", resolution=288))) - expected).max() <= 3


def test_annotations_are_drawn_unless_they_are_hidden():
    look = stream("1 0 0 rg 0 0 1 1 re f", "/Subtype/Form/BBox[0 0 1 1]")
    stamp = "<</Subtype/Stamp/Rect[{}]/F {}/AP<</N 3 0 R>>>>"
    highlight = "<</Subtype/Highlight/Rect[0 0 56 28]/QuadPoints[0 28 56 28 0 0 56 0]/C[1 1 0]>>"
    annotations = stamp.format("0 28 56 56", 4) + stamp.format("56 28 112 56", 2) + highlight
    colours = quadrant_colours(drawn(pdf("", page=f"/Annots[{annotations}]", more=[look])))
    assert colours.tolist() == [[[255, 0, 0], [255, 255, 255]], [[255, 255, 0], [255, 255, 255]]]


def test_a_form_shows_what_was_typed_into_it():
    def form(value):
        field = f"<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V({value})/Rect[0 0 56 56]/F 4/DA(/Helv 20 Tf 1 0 0 rg)>>"
        font = "/DR<</Font<</Helv<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
        catalog = f"/AcroForm<</Fields[3 0 R]/NeedAppearances true{font}>>"
        return drawn(pdf("", page="/Annots[3 0 R]", catalog=catalog, more=[field]))

    assert (form("") == 255).all()
    red, green, _ = form("Ada")
    assert (red == 255).all() and (green[:, :112] < 50).sum() > 200 and (green[:, 112:] == 255).all()


def test_flaws_that_viewers_forgive_change_no_pixel():
    clean = pdf(QUADRANT_CONTENT)
    for flawed in (
        b"\xef\xbb\xbf\r\nContent-Type: application/pdf\r\n\r\n" + clean,
        clean + bytes(8192),
        clean.removesuffix(b"%%EOF\n"),
        clean.replace(b"%PDF-1.7\n", b"%PDF-1.7\n% every offset is now wrong\n"),
        pdfs.encrypted(b""),
    ):
        assert torch.equal(drawn(flawed), drawn(clean))
    assert np.array_equal(quadrant_colours(drawn(clean)), QUADRANTS)


def test_a_file_that_cannot_be_shown_whole_is_refused_with_the_cause():
    xfa = pdf("", catalog="/NeedsRendering true/AcroForm<</Fields[]/XFA 3 0 R>>", more=[stream("<xdp/>")])
    # As in a file that was saved for the web, a trailer comes first.
    trailer_first = GREYS.replace(b"1 0 obj", b"trailer\n<</Root 1 0 R>>\n1 0 obj", 1)
    for data, cause in [
        (pdfs.encrypted(b"secret"), "protected by a password"),
        (GREYS[: len(GREYS) // 2], "truncated or damaged"),
        (trailer_first[: trailer_first.rindex(b"\nstream")], "truncated or damaged"),
        (b"%PDF-1.7\n" + bytes(range(256)), "truncated or damaged"),
        (GREYS.replace(b"/Count 5", b"/Count 6"), "Page 6 of .* is missing"),
        (pdf(), "has no pages"),
        (xfa, "XFA form"),
        (pdf("", catalog="/Collection<</Type/Collection>>"), "portfolio"),
        (pdf("", box="0 0 14400 3"), "Page 1 of .*max_aspect_ratio"),
        (GREY_TIFF[: len(GREY_TIFF) // 2], "list of pages breaks off"),
        (tiff(quadrants(), Image.new("F", (9, 9))), "Page 2 of .*32-bit"),
        (b"PK\3\4 a Word file", "Convert a document to PDF"),
        (b"", "neither a PDF"),
    ]:
        with refused(cause, FIELD):
            pages(file_part(data))
    with refused("stores no files", "messages[0].content[0].file.file_id"):
        pages({"type": "file", "file": {"file_id": "file-1"}})
    with refused("either file_data or file_url"):
        pages({"type": "file", "file": {"filename": "report.pdf"}})
    with refused("allowed_local_media_path"):
        pages(file_part(__file__))


def test_pages_count_against_the_limits_before_any_is_measured(monkeypatch):
    monkeypatch.setattr(documents.Document, "page_sizes", lambda *_: pytest.fail("measured"))
    for data in (GREYS, GREY_TIFF):
        with refused("At most 5 image.*gives 5 of them", FIELD):
            chat(user(file_part(data), image_part(saved(quadrants()))), builder(limit_mm_per_prompt={"image": 5}))
        with refused("over 4 pages .max_document_pages", FIELD):
            pages(file_part(data, pages=1), builder(max_document_pages=4))
    monkeypatch.undo()
    with refused("Page 2 of .*max_image_pixels"):
        pages(file_part(tiff(quadrants(), quadrants(200, 200))), builder(max_image_pixels=10_000))
    with refused("maximum context length.*dpi"):
        pages(file_part(GREYS), builder(max_model_len=100))


def test_a_page_that_never_ends_or_fills_the_memory_fails_alone():
    first, second = pages(file_part(pdfs.endless()), builder(page_timeout_s=0.2))
    with refused("Page 2 of .* over 0.2 seconds .*page_timeout_s", FIELD):
        second.source.load()
    [large] = pages(file_part(pdfs.inflating(2**27)), builder(max_page_memory_bytes=2**24))
    with refused("Page 1 of .*max_page_memory_bytes", FIELD):
        large.source.load()
    assert np.array_equal(quadrant_colours(first.source.load()[0]), QUADRANTS)
    assert pages(file_part(pdfs.endless(), pages=2))[0].source.load_while(lambda: False) is None


def test_a_crash_fails_the_page_and_a_renderer_does_not_outlive_its_parent():
    [page] = pages(file_part(pdfs.endless(), pages=2))
    idle = list(pool_of(_RENDERER).idle)

    def crash():
        [busy] = set(idle) - set(pool_of(_RENDERER).idle)
        busy.process.send_signal(signal.SIGSEGV)
        return True

    with refused("Page 2 of .* is damaged", FIELD):
        page.source.load_while(crash)

    script = "import pickle, sys; pickle.load(sys.stdin.buffer).load_while(lambda: print(flush=True) or True)"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdin.write(pickle.dumps(page.source))
        parent.stdin.flush()
        assert parent.stdout.readline() == b"\n"  # the page is being drawn
        parent.kill()
        parent.communicate(timeout=30)  # the renderer shares its output, which ends only when both have


def test_threads_draw_at_once_and_a_renderer_that_was_killed_is_replaced():
    large = pdf(*(f"{number / 255} g 0 0 112 56 re f" for number in range(1, 41)), more=[stream(bytes(2**26))])
    media = pages({"file": large})  # so large that it is closed and opened again on the way
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda item: levels([item])[0], media * 2)) == [*range(1, 41)] * 2
    for renderer in list(pool_of(_RENDERER).idle):
        renderer._popen.kill()
        renderer._popen.wait()
    assert levels(media[:1]) == [1]


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
def test_each_page_of_a_tiff_has_the_pixels_of_a_file_of_its_own(options, tmp_path):
    see_through = quadrants(90, 70).convert("RGBA")
    see_through.putalpha(100)
    images = [quadrants().convert("P"), quadrants(70, 130).convert("1"), see_through, quadrants().convert("CMYK")]
    (path := tmp_path / "scan.tif").write_bytes(tiff(*images, **options))
    for source in (path, path.read_bytes()):
        for page, image in zip(pages({"file": source}, builder(trusted=True)), images, strict=True):
            [alone] = pages(image_part(saved(image, "TIFF")))
            assert page.original_size == image.size and torch.equal(page.source.load(), alone.source.load())


def test_a_tiff_has_no_page_for_a_thumbnail_and_shows_faxes_and_turned_scans_upright():
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for image, options in [
            (quadrants(16, 8), {"tiffinfo": {254: 1}}),
            (quadrants(224, 56).convert("1"), {"dpi": (200, 100), "compression": "group4"}),
            (quadrants(16, 8), {"tiffinfo": {254: 1}}),
            (quadrants().transpose(Image.Transpose.ROTATE_90), {"tiffinfo": {274: 6}}),
        ]:
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    assert len(pages(file_part(tiff(*[quadrants()] * 3, tiffinfo={254: 3})))) == 3  # each marked as a smaller copy
    fax, turned = pages(file_part(file.getvalue()))
    assert (fax.original_size, turned.original_size, turned.page) == ((224, 112), (112, 56), 2)
    assert np.array_equal(quadrant_colours(turned.source.load()[0]), QUADRANTS)


@pytest.mark.parametrize("trusted", [False, True])
def test_a_file_is_read_once_for_all_the_parts_and_prompts_that_name_it(trusted, site, tmp_path, monkeypatch):
    (path := tmp_path / "report.pdf").write_bytes(GREYS)
    site.files["/report"] = GREYS
    opens, count_pages = [], Pdf.count_pages
    monkeypatch.setattr(Pdf, "count_pages", lambda *arguments: opens.append(1) or count_pages(*arguments))
    settings = {"allow_private_media_urls": True, "allowed_local_media_path": str(tmp_path)}
    using = builder(trusted=trusted, max_media_bytes=len(GREYS), **settings)
    for source in (str(path), f"{site.url}/report", GREYS):
        parts = [{"file": source, "pages": number} for number in range(1, 6)]
        prompts = [chat(user(*parts), using)]
        if source != f"{site.url}/report":
            prompts += [chat(user(part), using) for part in parts]
        assert levels(prompts[0].media) == [1, 2, 3, 4, 5] and opens.pop() and not opens
    assert len(site.requests) == 1


@pytest.mark.parametrize("data", [GREYS, GREY_TIFF], ids=["pdf", "tiff"])
def test_a_file_that_changes_on_disk_is_never_drawn_under_its_old_key(data, tmp_path):
    (path := tmp_path / "report").write_bytes(data + b"only here")
    using = builder(trusted=True)
    before = pages({"file": path}, using)
    path.write_bytes(greys(2))
    with refused("was changed or removed"):
        before[0].source.load()
    assert levels(pages({"file": path}, using)) == [1, 2]


@pytest.mark.parametrize(
    ("data", "kind"),
    [(pdf("", QUADRANT_CONTENT, box="0 0 100 61"), "pdf"), (tiff(quadrants(), quadrants(99, 61)), "tiff")]
    + [(saved(quadrants(99, 61), format), "image") for format in ("JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "HEIF")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_page_that_was_rendered_ahead_is_the_same_input(data, kind):
    document = open_document(data, InputSettings(), "scan")
    assert file_kind(data) == document.kind == kind and document.digest == hashlib.sha256(data).digest()
    options, last = MediaLoader(InputSettings(), opened()[0], True).defaults.image, document.page_count
    page = pickle.loads(pickle.dumps(render_page(document, last, options, "scan")))
    [ahead], [plain] = pages({"image": page}), pages({"file": document, "pages": last})
    for name in ("grid", "original_size", "page", "page_count"):
        assert getattr(ahead, name) == getattr(plain, name)
    assert torch.equal(ahead.source.load(), plain.source.load())
