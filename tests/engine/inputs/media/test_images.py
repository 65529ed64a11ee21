import base64
import contextlib
import io
import pickle
import urllib.parse

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, ImageOps

from testbed.standins import picture
from tests.engine.inputs.media.files import QUADRANTS, png, quadrant_colours, quadrants, saved
from tests.engine.inputs.shorthand import as_url, builder, image_part, media, processor, refused
from vl_engine import RequestError
from vl_engine.inputs.media import sources
from vl_engine.models.qwen.resize import smart_resize

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000"]


def pixels(data, **options):
    return media(image_part(data, **options)).source.load()[0]


def assert_shows(data, colours=QUADRANTS, size=(112, 56), tolerance=12):
    found = media(image_part(data))
    assert found.original_size == size
    assert np.abs(quadrant_colours(found.source.load()[0]) - colours).max() <= tolerance


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "size, max_pixels", [((112, 84), None), ((70, 98), None), ((1, 1), None), ((500, 19), None), ((641, 479), 50_000)]
)
def test_pixels_equal_those_of_transformers_bit_for_bit(format, size, max_pixels):
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    data = saved(Image.fromarray(noise), format)
    bounds = {"shortest_edge": 3136, "longest_edge": max_pixels or 12845056}
    reference = processor().image_processor(
        Image.open(io.BytesIO(data)), size=bounds, do_rescale=False, do_normalize=False, return_tensors="pt"
    )
    found = pickle.loads(pickle.dumps(media(image_part(data, max_pixels=max_pixels))))
    h, w = found.grid.h, found.grid.w
    assert list(found.grid[:3]) == reference["image_grid_thw"][0].tolist()
    patches = reference["pixel_values"].view(h // 2, w // 2, 2, 2, 3, 2, 14, 14)[:, :, :, :, :, 0]
    expected = patches.permute(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, 14 * h, 14 * w)
    assert torch.equal(found.source.load(), expected.to(torch.uint8))


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 10**6), st.integers(0, 10**7))
@settings(max_examples=300)
def test_sizes_are_rounded_as_transformers_rounds_them(width, height, least, extra):
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize as reference

    with contextlib.suppress(ValueError):  # an aspect ratio over 200
        assert smart_resize((width, height), least, least + extra, 28)[::-1] == reference(
            height, width, 28, least, least + extra
        )


@pytest.mark.parametrize(
    "format, mode, options",
    [
        *((format, "RGB", {}) for format in FORMATS),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("PNG", "P", {}),
        ("BMP", "P", {}),
        *(
            (format, "RGB", {"save_all": True, "append_images": [Image.new("RGB", (112, 56))]})
            for format in ("MPO", "HEIF")
        ),
    ],
)
def test_every_format_shows_its_main_picture(format, mode, options):
    assert_shows(saved(quadrants().convert(mode, palette=Image.Palette.ADAPTIVE), format, **options))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_shown_upright(format, orientation):
    stored = quadrants()
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    colours = np.asarray(upright.resize((2, 2), Image.Resampling.NEAREST))
    assert_shows(saved(quadrants(), format, exif=stored.getexif().tobytes()), colours, upright.size)


def test_damaged_exif_is_ignored():
    assert_shows(saved(quadrants(), "JPEG", exif=b"Exif\0\0not a directory"))


@pytest.mark.parametrize(
    "format, mode, colour, options, expected",
    [
        ("PNG", "RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("PNG", "RGBA", (0, 100, 255, 128), {}, (127, 177, 255)),
        ("PNG", "LA", (0, 51), {}, (204, 204, 204)),
        ("PNG", "P", 0, {"transparency": 0}, (255, 255, 255)),
        ("PNG", "P", 0, {"transparency": bytes([51])}, (204, 204, 204)),
        ("PNG", "L", 7, {"transparency": 7}, (255, 255, 255)),
        ("PNG", "1", 0, {"transparency": 0}, (255, 255, 255)),
        ("PNG", "RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("PNG", "I;16", 0x8000, {}, (128, 128, 128)),
        ("PNG", "I;16", 0x8000, {"transparency": 0x8000}, (255, 255, 255)),
        ("TIFF", "I;16B", 0x4040, {}, (64, 64, 64)),
        ("TIFF", "RGBA", (0, 0, 0, 51), {}, (204, 204, 204)),
        ("GIF", "P", 0, {"transparency": 0}, (255, 255, 255)),
        ("WEBP", "RGBA", (0, 0, 0, 51), {"lossless": True}, (204, 204, 204)),
        ("AVIF", "RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("HEIF", "RGBA", (0, 0, 0, 0), {"quality": -1}, (255, 255, 255)),
        ("JPEG", "L", 90, {}, (90, 90, 90)),
    ],
)
def test_alpha_lies_on_white_and_deep_samples_are_scaled(format, mode, colour, options, expected):
    assert_shows(saved(Image.new(mode, (112, 56), colour), format, **options), np.array(expected), tolerance=0)


@pytest.mark.parametrize(
    "colour_type, depth, pixel, chunks, expected",
    [
        (2, 16, "800040002000", {}, (128, 64, 32)),
        (2, 16, "800040002000", {"tRNS": bytes.fromhex("800040002000")}, (255, 255, 255)),
        (6, 16, "0000000000003333", {}, (204, 204, 204)),
        (4, 16, "00003333", {}, (204, 204, 204)),
        (0, 4, "50", {"tRNS": bytes.fromhex("0005")}, (255, 255, 255)),
    ],
)
def test_pngs_of_other_depths(colour_type, depth, pixel, chunks, expected):
    assert_shows(png(1, 1, bytes.fromhex("00" + pixel), depth, colour_type, **chunks), np.array(expected), (1, 1), 0)


def test_a_48_megapixel_photo_taken_sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert_shows(saved(quadrants(8000, 6000), "JPEG", exif=exif), np.rot90(QUADRANTS, -1), (6000, 8000))


@pytest.mark.parametrize("format", FORMATS)
def test_building_a_prompt_decodes_no_pixel(format, monkeypatch):
    data = saved(quadrants(), format)
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda self: pytest.fail("decoded"))
    assert media(image_part(data)).grid[:3] == (1, 4, 8)


@pytest.mark.parametrize("chunk", [7, 2**20])
def test_data_urls_as_clients_write_them(chunk, monkeypatch):
    monkeypatch.setattr(sources, "_CHUNK", chunk)
    data = saved(picture(0))
    data += b"\0" * ((1 - len(data)) % 3)  # so that its base64 is padded
    plain = base64.b64encode(data).decode()
    spellings = [
        f"data:image/jpeg;base64,{plain}",
        f"data:;base64,{plain}",
        f" DATA:image/png;charset=utf-8;BASE64, {plain}\n",
        f"data:image/png;base64,{plain.rstrip('=')}",
        "data:image/png;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(data).decode(),
        "data:image/png;base64," + urllib.parse.quote(plain, safe=""),
    ]
    assert {media(image_part(url)).key for url in spellings} == {media(image_part(data)).key}


@pytest.mark.parametrize(
    "url, message",
    [
        ("data:image/png;base64,b'iVBORw0KGgo='", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png,iVBORw0KGgo", "must have the form"),
        ("data:image/png;base64,", "not a readable JPEG"),
        ("iVBORw0KGgo=", "must be an http"),
        ("ftp://example.invalid/a.png", "must be an http"),
        (as_url(b"<svg xmlns='http://www.w3.org/2000/svg'/>"), "not a readable JPEG"),
        *((as_url(saved(quadrants(), format)), "not a readable JPEG") for format in ("EPS", "PPM", "TGA", "ICO")),
        (as_url(saved(Image.new("F", (8, 8)), "TIFF")), "8 or 16 bits"),
        (as_url(b"\xff\xd8" + b"\xff" * 10**5 + saved(quadrants(), "JPEG")[2:]), "not a readable JPEG"),
        (as_url(png(402, 2)), "at most 200 times"),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_not_a_picture_is_refused_by_field(url, message):
    with refused(message, "messages[0].content[0].image_url"):
        media(image_part(url))


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_refused(format):
    data = saved(picture(0, 224, 224), format)
    with refused("truncated|not a readable", "messages[0].content[0].image_url"):
        pixels(data[: len(data) * 3 // 4])


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("format", FORMATS)
def test_a_mutated_file_is_refused_or_decodes_to_the_size_in_its_header(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(picture(0, 60, 40), format, exif=exif.tobytes())
    small = builder(max_image_pixels=10**6)

    @given(st.dictionaries(st.integers(0, min(len(data), 700) - 1), st.integers(0, 255), max_size=4))
    @settings(max_examples=60)
    def check(changes):
        with contextlib.suppress(RequestError):
            found = media(image_part(bytes(changes.get(i, byte) for i, byte in enumerate(data))), small)
            if format != "TIFF":  # whose pixels may be oblong
                assert found.source.picture.pixels().shape[1::-1] == found.original_size
            assert found.source.load().shape == (1, 3, 14 * found.grid.h, 14 * found.grid.w)

    check()


def test_the_key_follows_content_size_salt_and_tenant():
    image = picture(0)
    changed = image.copy()
    changed.putpixel((5, 5), tuple(value ^ 1 for value in image.getpixel((5, 5))))
    part = image_part(saved(image))
    keys = [
        media(part).key,
        media(image_part(saved(changed))).key,
        media({"image": image}).key,
        media({"image": changed}).key,
        media(image_part(saved(image), max_pixels=3136)).key,
        media(part, cache_salt="a").key,
        media(part, tenant="a").key,
    ]
    assert len(set(keys)) == len(keys)
    assert media(image_part(saved(image), max_pixels=10**6)).key == keys[0]  # the same pixels


@pytest.mark.parametrize(
    "server, request_options, part, size",
    [
        ({}, {}, {}, (1120, 560)),
        ({"max_pixels": 160_000}, {}, {}, (560, 280)),
        ({"max_pixels": 160_000}, {"max_pixels": 10**7}, {"max_pixels": 10**7}, (560, 280)),
        ({}, {"max_pixels": 40_000}, {}, (280, 140)),
        ({}, {"size": {"longest_edge": 40_000}}, {}, (280, 140)),
        ({}, {"max_pixels": 40_000}, {"max_pixels": 160_000}, (560, 280)),
        ({}, {"max_pixels": 40_000}, {"min_pixels": 160_000}, (560, 280)),
        ({"min_pixels": 2_500_000}, {}, {}, (2240, 1120)),
        ({"min_pixels": 2_500_000}, {}, {"max_pixels": 40_000}, (280, 140)),
        ({}, {}, {"detail": "low"}, (700, 336)),
        ({"max_pixels": 160_000}, {}, {"detail": "low"}, (560, 280)),
        ({"max_pixels": 160_000}, {}, {"detail": "high"}, (560, 280)),
        ({}, {}, {"resized_width": 280, "resized_height": 420}, (280, 420)),
    ],
)
def test_a_part_overrules_the_request_within_the_servers_cap(server, request_options, part, size):
    using = builder(mm_processor_kwargs=server)
    grid = media(image_part(png(1120, 560), **part), using, mm_processor_kwargs=request_options).grid
    assert (14 * grid.w, 14 * grid.h) == size


@pytest.mark.parametrize(
    "options, message",
    [
        ({"min_pixels": 10**8}, "at most 12845056, the server's max_pixels"),
        ({"resized_width": 10**4, "resized_height": 10**4}, "the server's max_pixels"),
        ({"resized_width": 10**6, "resized_height": 1}, "200 times"),
        ({"resized_width": 280}, "both"),
        ({"min_pixels": 9000, "max_pixels": 8000}, "at most max_pixels"),
        ({"max_pixels": float("nan")}, "whole number"),
        ({"max_pixels": -1}, "whole number"),
        ({"fps": float("inf")}, "number above"),
        ({"max_pixel": 5}, "Did you mean 'max_pixels'"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, message):
    with refused(message, "mm_processor_kwargs"):
        media(image_part(png(56, 56)), mm_processor_kwargs=options)


def test_python_callers_may_give_paths_pil_images_and_arrays(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    path = tmp_path / "a photo.png"
    path.write_bytes(saved(quadrants().transpose(Image.Transpose.ROTATE_270), exif=exif))
    array = np.array(quadrants())
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    trusted = builder(trusted=True)
    for source in (path, str(path), path.as_uri(), f"file://{path}", Image.open(path), array, tensor, tensor.float()):
        assert torch.equal(media({"type": "image", "image": source}, trusted).source.load()[0], tensor)
    with refused("from 0 to 255"):
        media({"image": array / 255}, trusted)


def test_a_jpeg_2000_scan_may_be_a_bare_codestream_of_16_bits():
    grey = np.asarray(quadrants().convert("L"))
    data = saved(Image.fromarray(grey.astype(np.uint16) * 257), "JPEG2000", no_jp2=True)
    assert torch.equal(pixels(data), pixels(saved(Image.fromarray(grey))))


def test_a_jpeg_2000_files_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = srgb.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    plain, box = saved(quadrants(), "JPEG2000"), (11 + len(profile)).to_bytes(4) + b"colr\2\0\0" + profile
    header, colr = plain.index(b"jp2h") - 4, plain.index(b"colr") - 4
    length = int.from_bytes(plain[header : header + 4]) + len(box) - 15
    data = plain[:header] + length.to_bytes(4) + plain[header + 4 : colr] + box + plain[colr + 15 :]
    assert torch.equal(pixels(data), pixels(saved(quadrants(), icc_profile=profile)))
    assert not torch.equal(pixels(data), pixels(plain))
