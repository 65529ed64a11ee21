"""The model sees what a viewer shows, whatever a picture's depth, transparency, colour space or shape of pixel."""

import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageDraw, PngImagePlugin

from tests.engine.inputs.media.files import gif, png, quadrants, saved
from tests.engine.inputs.media.pdfs import file_part
from tests.engine.inputs.shorthand import image_part, media, refused, video_part

RAMP = np.tile(np.linspace(0, 255, 112).round().astype(np.uint16), (56, 1))
COLOURS = np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2])


def seen(part, **options):
    """[frames, height, width, 3]"""
    return media(part, **options).source.load().permute(0, 2, 3, 1).numpy().astype(int)


def widened(samples, bits):
    return (samples << (bits - 8)) + (samples >> (16 - bits))


def deep_png(samples, **chunks):
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[np.atleast_3d(samples).shape[2]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    return png(*samples.shape[1::-1], rows, 16, colour_type, **chunks)


def deep_tiff(samples, order="<", photometric=None, deflate=False, planar=False):
    samples = np.atleast_3d(samples).astype(f"{order}u2")
    height, width, channels = samples.shape
    strips = [plane.tobytes() for plane in (samples.transpose(2, 0, 1) if planar else [samples])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = list(map(len, strips))
    photometric = min(channels, 2) if photometric is None else photometric
    tags = {256: [width], 257: [height], 258: [16] * channels, 259: [8 if deflate else 1], 262: [photometric]}
    tags |= {273: np.cumsum([8, *sizes[:-1]]), 277: [channels], 278: [height], 279: sizes, 284: [1 + planar]}
    body, entries = b"".join(strips), b""
    for tag, values in tags.items():
        entries += struct.pack(f"{order}2H2I", tag, 4, len(values), values[0] if len(values) == 1 else 8 + len(body))
        body += struct.pack(f"{order}{len(values)}I", *values)
    header = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


DEEP_FORMS = {
    "PNG": lambda samples: image_part(deep_png(samples)),
    "TIFF": lambda samples: image_part(deep_tiff(samples)),
    "big-endian TIFF": lambda samples: image_part(deep_tiff(samples, ">")),
    "compressed TIFF": lambda samples: file_part(deep_tiff(samples, deflate=True)),
    "TIFF in planes": lambda samples: image_part(deep_tiff(samples, planar=True)),
    "PIL image": lambda samples: {"image": Image.open(io.BytesIO(deep_png(samples)))},
    "array": lambda samples: {"image": samples},
    "int32 tensor": lambda samples: {"image": torch.from_numpy(samples.astype(np.int32))},
}


@pytest.mark.parametrize("form", DEEP_FORMS)
@pytest.mark.parametrize("samples", [RAMP, COLOURS], ids=["grey", "colour"])
def test_16_bits_may_hold_fewer(form, samples):
    for bits in (8, 10, 12, 14, 16):
        assert (seen(DEEP_FORMS[form](widened(samples, bits)))[0] == np.atleast_3d(samples)).all(), bits


@pytest.mark.parametrize("factor", [256, 257])
@pytest.mark.parametrize("samples", [RAMP // 20, COLOURS // 20], ids=["grey", "colour"])
def test_a_dark_picture_that_was_widened_to_16_bits_stays_dark(samples, factor):
    assert (seen(image_part(deep_png(samples * factor)))[0] == np.atleast_3d(samples)).all()


@pytest.mark.parametrize("opaque", [4095, 65535])
@pytest.mark.parametrize("samples", [RAMP, COLOURS], ids=["grey", "colour"])
def test_alpha_has_the_depth_of_the_colours_or_its_own(samples, opaque):
    data = deep_png(np.dstack([widened(samples, 12), np.full_like(RAMP, opaque)]))
    assert (seen(image_part(data))[0] == np.atleast_3d(samples)).all()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("bits", [12, 16])
def test_white_may_be_zero(order, deflate, bits):
    data = deep_tiff(widened(255 - RAMP, bits), order, 0, deflate)
    for part in (image_part(data), file_part(data), {"image": Image.open(io.BytesIO(data))}):
        assert (seen(part)[0, ..., 0] == RAMP).all()


@pytest.mark.parametrize("samples", [RAMP, COLOURS], ids=["grey", "colour"])
def test_a_hot_pixel_does_not_darken_the_rest(samples):
    deep = widened(samples, 12)
    deep[0, 0] = 65535
    assert (seen(image_part(deep_png(deep)))[0, 1:] == np.atleast_3d(samples)[1:]).all()


def test_whole_numbers_may_overshoot():
    array = np.full((56, 56, 3), 200)
    array[0, 0] = 256, -1, 200
    assert seen({"image": array})[0, 0, :2].tolist() == [[255, 0, 200], [200] * 3]


def test_a_tiffs_palette_may_hold_8_bits():
    palette = Image.fromarray(COLOURS.astype(np.uint8)).convert("P", palette=Image.Palette.ADAPTIVE)
    data = saved(palette, "TIFF")
    entries = np.array(Image.open(io.BytesIO(data)).tag_v2[320], "<u2")
    narrow = data.replace(entries.tobytes(), (entries >> 8).tobytes())
    assert narrow != data and (seen(image_part(narrow)) == COLOURS).all()


def test_a_fourth_byte_that_is_always_0_is_no_alpha():
    padded = np.dstack([COLOURS, 0 * RAMP]).astype(np.uint8)
    header = struct.pack("<IiiHHI20x4I", 56, 112, -56, 1, 32, 3, 0xFF, 0xFF00, 0xFF0000, 0xFF000000)
    bmp = b"BM" + struct.pack("<I4xI", 70 + padded.size, 70) + header + padded.tobytes()
    for part in (image_part(bmp), {"image": padded}):
        assert (seen(part) == COLOURS).all()


def test_a_png_may_hold_linear_light():
    assert np.abs(seen(image_part(png(1, 1, b"\0\x80\x80\x80", gAMA=(100_000).to_bytes(4)))) - 188).max() <= 1


def test_the_frames_of_a_16_bit_array_share_one_depth():
    frames = np.stack([widened(COLOURS, 12), widened(COLOURS // 32, 12)])
    assert (seen({"video": frames}) == [COLOURS, COLOURS // 32]).all()


@pytest.mark.parametrize(
    "array",
    [
        COLOURS / 255,
        (COLOURS / 255 - 0.45) / 0.27,
        COLOURS * 16.0,
        COLOURS - 128.0,
        COLOURS.astype(int) - 1000,
        COLOURS.astype(int) << 16,
        np.full((8, 8, 3), np.nan),
    ],
    ids=range(7),
)
def test_an_array_of_an_unknown_range_is_refused(array):
    with refused("from 0 to 255"):
        media({"image": array})


def lettering(*inks, size=(112, 56), **options):
    """A line of text in each ink, on transparency."""
    image = Image.new("RGBA", size)
    for line, ink in enumerate(inks):
        ImageDraw.Draw(image).text((4, 4 + 26 * line), "Total 42", ink, font_size=22, **options)
    return image


def window():
    image = Image.new("RGBA", (112, 56))
    ImageDraw.Draw(image).rounded_rectangle((0, 0, 111, 55), 6, "white")
    return image


@pytest.mark.parametrize(
    "image, background",
    [
        (lettering("white"), 0),
        (lettering("#ffffa0"), 0),
        (lettering("white", "red"), 0),
        (lettering((255, 255, 255, 90)), 0),
        (lettering("white", "black"), 128),
        (lettering("black", stroke_width=2, stroke_fill="white"), 128),
        (lettering("white", stroke_width=2, stroke_fill="black"), 255),
        (lettering("black", "red"), 255),
        (window(), 255),
    ],
    ids=range(9),
)
def test_what_is_drawn_on_transparency_can_be_seen(image, background):
    expected = Image.alpha_composite(Image.new("RGBA", image.size, (background,) * 3), image).convert("RGB")
    for part in (image_part(saved(image)), file_part(saved(image, "TIFF")), {"image": np.asarray(image)}):
        assert np.abs(seen(part)[0] - expected).max() <= 1


@pytest.mark.parametrize(
    "panel, ink, background",
    [("white", "black", 128), ("white", "#444", 128), ("black", "white", 128), ("red", "white", 0)],
)
@pytest.mark.parametrize("margin", [28, 400])
def test_a_small_caption_beside_a_large_panel_can_be_seen(panel, ink, background, margin):
    image = Image.new("RGBA", (1120, 840))
    ImageDraw.Draw(image).rectangle((0, margin, 1120, 840), panel)
    ImageDraw.Draw(image).text((500, 4), "Fig. 1", ink, font_size=16)
    assert seen(image_part(saved(image)))[0, 0, 0].tolist() == [background] * 3


def test_a_background_that_was_asked_for_is_kept():
    part, white = image_part(saved(lettering("white"))), {"image": {"rgba_background_color": [255, 255, 255]}}
    assert media(part, media_io_kwargs=white).key != media(part).key
    assert seen(part, media_io_kwargs=white).min() > 250


def test_a_videos_background_does_not_flicker():
    frames = [lettering("white"), lettering("red"), lettering("white", "white"), lettering("red", "red")]
    data = saved(frames[0], "WEBP", save_all=True, append_images=frames[1:], duration=500, lossless=True)
    assert seen(video_part(data))[:, 0, 0].tolist() == [[0, 0, 0]] * 4
    assert seen(video_part(gif([np.asarray(lettering("white"))], 500)))[:, 0, 0].max() == 0


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# Its primaries are in another order, so its red is sRGB's blue.
BGR = SRGB.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")


def linear_grey_profile():
    header = bytearray(SRGB[:128])
    curve = b"curv" + bytes(4) + struct.pack(">IH2x", 1, 256)
    header[:4], header[16:20] = struct.pack(">I", 144 + len(curve)), b"GRAY"
    return bytes(header) + struct.pack(">I4s2I", 1, b"kTRC", 144, len(curve)) + curve


@pytest.mark.parametrize(
    "format, mode",
    [*((format, "RGB") for format in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF")), ("PNG", "RGBA"), ("PNG", "P")],
)
def test_a_colour_profile_is_applied(format, mode):
    image = Image.new("RGB", (56, 56), (200, 120, 40)).convert(mode, palette=Image.Palette.ADAPTIVE)
    data = saved(image, format, icc_profile=BGR, **{"lossless": True} if format == "WEBP" else {})
    for part in (image_part(data), {"image": Image.open(io.BytesIO(data))}):
        assert np.abs(seen(part) - (40, 120, 200)).max() <= 3


def test_a_profile_of_greys_is_applied_at_any_depth():
    profile = linear_grey_profile()
    for image in (Image.new("L", (56, 56), 128), Image.new("I;16", (56, 56), 0x8080)):
        assert np.abs(seen(image_part(saved(image, icc_profile=profile))) - 188).max() <= 1


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("profile", [SRGB, BGR[:200], linear_grey_profile()], ids=["sRGB", "damaged", "of greys"])
def test_other_profiles_change_no_pixel(format, profile):
    image = Image.fromarray(COLOURS.astype(np.uint8))
    assert (seen(image_part(saved(image, format, icc_profile=profile))) == seen(image_part(saved(image, format)))).all()


# Primaries and transfer; black, 18% grey and white as ITU-R BT.2408 has them, and the brightest; what sRGB makes of it.
HDR_GREYS = {"PQ": (9, 16, [0, 0.38, 0.58, 1]), "HLG": (9, 18, [0, 0.38, 0.75, 1])}
SDR_GREYS = [0, 100, 240, 254]  # that grey is 26 nits, and white 203


def bands(colours):
    """Four of them, of 28 columns each."""
    row = (np.array(colours).reshape(4, -1) * np.ones(3) * 255).round().astype(np.uint8)
    return np.tile(row.repeat(28, 0), (56, 1, 1))


def tagged(pixels, form, primaries, transfer):
    image = Image.fromarray(pixels)
    if form == "PNG":
        info = PngImagePlugin.PngInfo()
        info.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        return image_part(saved(image, pnginfo=info))
    if form == "HEIF":
        return image_part(saved(image, form, quality=-1, color_primaries=primaries, transfer_characteristics=transfer))
    if form == "AVIF":
        start, box, rest = saved(image, form, quality=100).partition(b"colrnclx")
        return image_part(start + box + struct.pack(">2H", primaries, transfer) + rest[4:])
    return video_part(clip(pixels, "yuv420p10le", color_primaries=primaries, color_trc=transfer))


def clip(pixels, pix_fmt="yuv420p", format="mp4", turn=0, **properties):
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream("libx264", 2, {"qp": "1"}, pix_fmt=pix_fmt)
        stream.height, stream.width = pixels.shape[:2]
        stream.set_display_rotation(turn)
        for name, value in properties.items():
            setattr(stream.codec_context, name, value)
        for _ in range(2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize("form", ["PNG", "HEIF", "AVIF", "video"])
@pytest.mark.parametrize("curve", HDR_GREYS)
def test_hdr_is_tone_mapped(form, curve):
    primaries, transfer, greys = HDR_GREYS[curve]
    shown = seen(tagged(bands(greys), form, primaries, transfer))[0, 28, 14::28]
    assert np.abs(shown - np.array(SDR_GREYS)[:, None]).max() <= 4


@pytest.mark.parametrize("form", ["PNG", "HEIF", "AVIF", "video"])
def test_a_wide_gamut_is_converted(form):
    """The first is sRGB's (204, 102, 51) by CSS Color 4's matrices."""
    shown = seen(tagged(bands([(0.7485, 0.4217, 0.2496)] * 4), form, 12, 13))[0, 28, 56]
    assert np.abs(shown - (204, 102, 51)).max() <= 4


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
@pytest.mark.parametrize(
    "aspect, turn, size", [(Fraction(2), 0, (224, 56)), (Fraction(1, 2), 0, (112, 112)), (Fraction(2), 90, (56, 224))]
)
def test_anamorphic_video_has_the_shape_that_a_player_gives_it(format, aspect, turn, size):
    if turn and format == "avi":
        size = size[::-1]  # it cannot state a rotation
    found = media(video_part(clip(np.asarray(quadrants()), format=format, turn=turn, sample_aspect_ratio=aspect)))
    assert found.original_size == size and found.source.load().shape[2:] == size[::-1]


def test_a_fax_that_is_given_as_an_image_has_its_true_shape():
    assert media(image_part(saved(quadrants(), "TIFF", dpi=(200, 100)))).original_size == (112, 112)
