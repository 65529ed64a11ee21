"""An animation that is given as an image is read as a video, or gives the frames that `pages` chooses."""

import asyncio
import io
import pickle
import pkgutil

import pytest
from PIL import Image

from tests.engine.inputs.media.files import frame_numbers, numbered_frames, saved
from tests.engine.inputs.media.pdfs import file_part, tiff
from tests.engine.inputs.shorthand import as_url, builder, chat, image_part, media, refused, user, video_part
from vl_engine.inputs import isolation

FORMATS = ["GIF", "PNG", "WEBP", "AVIF"]


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    """Saves starting a process for each file. The playground's tests go through the real one."""
    monkeypatch.setattr(isolation, "run_isolated", lambda name, *arguments, **_: pkgutil.resolve_name(name)(*arguments))


def animation(format, count=12, duration=250, size=(64, 32), **options):
    first, *rest = map(Image.fromarray, numbered_frames(count, *size))
    return saved(first, format, save_all=True, append_images=rest, duration=duration, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_an_animation_is_the_same_video_in_any_part(format):
    data = animation(format)
    as_video = chat(user("Before", video_part(data), "after"))
    for part in (image_part(data), file_part(data)):
        assert chat(user("Before", part, "after")).token_ids == as_video.token_ids
        found = pickle.loads(pickle.dumps(media(part)))
        assert (found.kind, found.key, found.seconds_per_grid) == ("video", as_video.media[0].key, 1)
        assert frame_numbers(found.source.load()) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("format", FORMATS)
def test_a_frame_is_shown_for_as_long_as_the_file_says(format):
    found = media(image_part(animation(format, 3, [500, 2000, 500])))
    assert frame_numbers(found.source.load()) == [0, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_frames_without_a_duration_last_a_tenth_of_a_second(format):
    assert media(image_part(animation(format, 40, 0))).frame_times == pytest.approx([n / 2 for n in range(8)])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("durations", [[100] * 3, [100, 100, 655_000], [100, 60_000, 100]], ids=str)
def test_each_frame_of_a_short_animation_is_seen_and_none_many_times(format, durations):
    assert frame_numbers(media(image_part(animation(format, 3, durations))).source.load()) == [0, 1, 2, 2]


def test_a_last_frame_may_be_held_for_hours():
    assert media(image_part(animation("WEBP", 3, [100, 100, 10**7]))).kind == "video"


@pytest.mark.parametrize("format", FORMATS)
def test_a_pil_image_is_the_frame_that_it_is_on(format):
    image = Image.open(io.BytesIO(animation(format)))
    assert frame_numbers(media({"image": image}).source.load()) == [0]
    image.seek(2)
    assert frame_numbers(media({"image": image}).source.load()) == [2]


def test_the_still_before_a_pngs_animation_is_no_frame():
    data = animation("PNG", 5, 500, default_image=True)
    assert frame_numbers(media(image_part(data)).source.load()) == [1, 2, 3, 4]
    assert frame_numbers(media(image_part(data, pages=1)).source.load()) == [1]


def test_the_options_of_videos_apply():
    data = animation("WEBP")
    for found in (
        media(image_part(data, fps=4)),
        media(image_part(data), mm_processor_kwargs={"videos_kwargs": {"fps": 4}}),
        media(image_part(data), media_io_kwargs={"video": {"num_frames": 12}}),
    ):
        assert frame_numbers(found.source.load()) == list(range(12))


def test_animations_and_videos_share_the_context():
    data, using = animation("GIF", size=(640, 320)), builder(max_model_len=1024)
    grids = [each.grid for each in chat(user(video_part(data), image_part(data)), using).media]
    assert grids[0] == grids[1] and 2 * grids[0].tokens <= 768


@pytest.mark.parametrize("format", FORMATS)
def test_where_video_is_off_pages_chooses_frames(format):
    data, using = animation(format), builder(limit_mm_per_prompt={"video": 0})
    with refused('12 frames, and video is off.*"pages": 1', "messages[0].content[0].image_url"):
        media(image_part(data), using)
    frames = chat(user(image_part(data, pages="12,1-2")), using).media
    assert [(each.kind, each.page, each.page_count) for each in frames] == [("image", n, 12) for n in (12, 1, 2)]
    assert [frame_numbers(each.source.load()) for each in frames] == [[11], [0], [1]]
    assert len({each.key for each in frames}) == 3


@pytest.mark.parametrize(
    "settings, parts, message",
    [
        (
            {"limit_mm_per_prompt": {"video": 1}},
            [video_part(animation("GIF")), image_part(animation("GIF"))],
            "1 video",
        ),
        ({"limit_mm_per_prompt": {"image": 5}}, [image_part(animation("GIF"), pages="all")], "At most 5 image"),
        ({"max_video_seconds": 2}, [image_part(animation("WEBP"))], "max_video_seconds"),
        ({"max_video_pixels": 20_000}, [image_part(animation("PNG"))], "max_video_pixels"),
        ({}, [image_part(animation("GIF"), pages=13)], "has 12 page"),
        ({}, [{"video": [as_url(animation("GIF"))] * 2}], "holds several pictures"),
        ({}, [{"video": [as_url(tiff(*[Image.new("L", (56, 56))] * 2))] * 2}], "holds several pictures"),
    ],
    ids=range(7),
)
def test_limits_hold(settings, parts, message):
    with refused(message):
        chat(user(*parts), builder(**settings))


def test_a_late_frame_has_a_time_limit():
    found = media(image_part(animation("GIF"), pages=12), builder(page_timeout_s=1e-9))
    with refused("Frame 12 of .*page_timeout_s"):
        found.source.load()


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_animation_is_refused(format):
    data = animation(format)
    with refused("truncated|not a readable"):
        media(image_part(data[:-30])).source.load()


def test_a_gif_of_nothing_but_pieces_is_refused():
    still = saved(Image.new("P", (56, 56)), "GIF")
    with refused("damaged"):
        media(image_part(still[:-1] + b"!\xfe" + b"\1a" * 200_000 + b"\0;"))


def test_a_raw_prompt_is_told_where_an_animation_belongs():
    using = builder()
    prompt = using.read_prompt("<|image_pad|>", multi_modal_data={"image": animation("GIF")})
    with refused("belongs under video.*pages", "multi_modal_data.image[0]"):
        asyncio.run(using.build(prompt))
