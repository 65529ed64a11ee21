"""vLLM's `media_io_kwargs` and forms of video, and the options of transformers and qwen-vl-utils."""

import base64
from functools import cache

import numpy as np
import pytest
from PIL import Image

from tests.engine.inputs.media.files import encoded, frame_numbers, numbered_frames, saved
from tests.engine.inputs.shorthand import builder, chat, image_part, media, processor, refused, user, video_part
from vl_engine import StartupError
from vl_engine.inputs import isolation
from vl_engine.inputs.media.container import sample_video

BLUE = {"image": {"rgba_background_color": [0, 0, 255]}}


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(isolation, "run_isolated", lambda _, *arguments, **limits: sample_video(*arguments))


@cache
def clip():
    """Four seconds."""
    return encoded(numbered_frames(120), g="12")


@cache
def jpeg_frames(count):
    frames = (base64.b64encode(saved(Image.fromarray(frame), "JPEG")).decode() for frame in numbered_frames(count))
    return f"data:video/jpeg;base64,{','.join(frames)}"


def seen(part, using=None, **options):
    found = media(part, using, **options)
    return frame_numbers(found.source.load()), pytest.approx(found.seconds_per_grid)


@pytest.mark.parametrize(
    "server, io, kwargs, part, frames",
    [
        ({}, {}, {"fps": 2, "do_sample_frames": True}, {}, 8),
        ({}, {}, {"fps": [3.0], "do_sample_frames": False}, {}, 12),
        ({}, {}, {"num_frames": 6}, {}, 6),
        ({}, {}, {"fps": 1, "videos_kwargs": {"fps": 5}}, {}, 20),
        ({}, {"num_frames": 30}, {}, {}, 30),
        ({}, {"num_frames": 30, "fps": 3}, {}, {}, 12),
        ({}, {"num_frames": 6, "fps": 3}, {}, {}, 6),
        ({}, {"num_frames": 6, "fps": 3, "max_frames": 100}, {}, {}, 6),
        ({}, {"num_frames": 7}, {}, {}, 6),
        ({}, {"num_frames": 2048, "fps": -1}, {}, {}, 120),
        ({}, {"fps": 10, "max_frames": 10, "backend": "torchcodec", "frame_recovery": True}, {}, {}, 10),
        ({"num_frames": -1}, {}, {}, {}, 8),
        ({"num_frames": -1}, {}, {"fps": 5, "do_sample_frames": True}, {}, 20),
        ({"num_frames": 10}, {}, {}, {}, 10),
        ({"num_frames": 10}, {}, {"fps": 5}, {}, 10),
        ({"num_frames": 10}, {"fps": 5}, {}, {}, 20),
        ({"fps": 1}, {"num_frames": 12}, {}, {}, 12),
        ({"num_frames": 10}, {}, {}, {"nframes": 24}, 24),
    ],
)
def test_how_many_frames_are_sampled_from_a_file(server, io, kwargs, part, frames):
    using = builder(media_io_kwargs={"video": server})
    found = seen(video_part(clip(), **part), using, media_io_kwargs={"video": io}, mm_processor_kwargs=kwargs)
    assert found == ([i * 120 // frames for i in range(frames)], 8 / frames)


def test_each_video_has_its_own_rate_in_a_list_of_them():
    messages = user(video_part(clip()), image_part(saved(Image.new("RGB", (56, 56)))), video_part(jpeg_frames(4)))
    found = chat(messages, mm_processor_kwargs={"fps": [1.0, 8.0], "do_sample_frames": False}).media
    assert [(item.grid.t, item.seconds_per_grid) for item in found] == [(2, 2), (1, 0), (2, 0.25)]
    with refused("one for each video", "mm_processor_kwargs"):
        chat(messages, mm_processor_kwargs={"fps": [1.0]})


def test_a_part_of_a_video():
    assert seen(video_part(clip(), video_start=1, video_end=2.99)) == ([30, 45, 60, 75], 1)
    assert seen(video_part(clip(), video_start=2, video_end=99)) == ([60, 75, 90, 105], 1)
    assert seen(video_part(clip(), video_end=0.1, nframes=4)) == ([0, 1, 2, 3], 2 / 30)
    assert media(video_part(clip(), video_end=1.99)).key != media(video_part(clip(), video_start=2)).key
    held = encoded(numbered_frames(33), times=[0, 2, 3] + [4 + i / 30 for i in range(30)])
    assert seen(video_part(held, video_start=1.5, video_end=3.5)) == ([0, 1, 1, 2], 1)
    with refused("lasts 4 seconds"):
        media(video_part(clip(), video_start=4))
    with refused("later than video_start"):
        media(video_part(clip(), video_start=2, video_end=1))
    with refused("list of frames"):
        media(video_part(jpeg_frames(4), video_start=1))


@pytest.mark.parametrize(
    "io, part, seconds",
    [
        ({}, {}, 1),
        ({}, {"sample_fps": 0.5, "raw_fps": 30}, 4),
        ({"fps": 4}, {}, 0.5),
        ({"duration": 20}, {}, 1),
        ({"fps": 30.0, "total_num_frames": 900, "frames_indices": list(range(0, 880, 22)), "duration": 30}, {}, 1.5),
    ],
)
def test_frames_in_one_data_url_are_all_used_at_the_rate_that_their_metadata_gives(io, part, seconds):
    assert seen(video_part(jpeg_frames(40), **part), media_io_kwargs={"video": io}) == (list(range(40)), seconds)


def test_listed_frames_are_sampled_as_by_transformers_if_that_is_asked_for():
    from transformers.video_utils import VideoMetadata

    metadata = VideoMetadata(total_num_frames=40, fps=10.0)
    expected = processor().video_processor.sample_frames(metadata, fps=2).tolist(), 1
    sample, array = {"do_sample_frames": True}, np.stack(numbered_frames(40))
    assert seen(video_part(jpeg_frames(40)), media_io_kwargs={"video": {"fps": 10, **sample}}) == expected
    assert seen({"video": (array, {"fps": 10, "total_num_frames": 40, **sample})}) == expected
    assert seen({"video": (array, metadata)}, mm_processor_kwargs={"fps": 2, **sample}) == expected


def test_frames_that_were_resized_already_keep_their_size():
    frames = np.zeros((2, 840, 1120, 3), np.uint8)
    assert media({"video": frames}).grid[:3] == (1, 48, 64)
    assert media({"video": frames}, mm_processor_kwargs={"do_resize": False}).grid[:3] == (1, 60, 80)


@pytest.mark.parametrize("form", ["file", "16 bits", "object", "frame", "gif"])
def test_the_background_behind_transparent_pixels(form):
    clear, dotted = Image.new("RGBA", (56, 56)), Image.new("RGBA", (56, 56))
    dotted.putpixel((0, 0), (9, 9, 9, 255))
    part = {
        "file": image_part(saved(clear)),
        "16 bits": image_part(saved(Image.new("I;16", (56, 56)), transparency=0)),
        "object": {"image": clear},
        "frame": {"video": [clear]},
        "gif": video_part(saved(clear, "GIF", save_all=True, append_images=[dotted], duration=100, disposal=2)),
    }[form]
    white, asked, set_up = media(part), media(part, media_io_kwargs=BLUE), media(part, builder(media_io_kwargs=BLUE))
    assert [item.source.load()[0, :, 9, 9].tolist() for item in (white, asked)] == [[255, 255, 255], [0, 0, 255]]
    assert white.key != asked.key == set_up.key


@pytest.mark.parametrize(
    "options, message",
    [
        ({"media_io_kwargs": {"video": {"num_frame": 4}}}, "num_frames"),
        ({"media_io_kwargs": {"video": {"num_frames": 0}}}, "at least 1"),
        ({"media_io_kwargs": {"video": {"video_backend": "molmo2"}}}, "video_backend"),
        ({"media_io_kwargs": {"video": {"frames_indices": [0, 5]}}}, "4 frames, but 2 frames_indices"),
        ({"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 256]}}}, "0 to 255"),
        ({"mm_processor_kwargs": {"do_normalize": False}}, "only as true"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, message):
    with refused(message):
        media(video_part(jpeg_frames(4)), **options)


def test_too_many_frames_in_a_data_url_are_refused():
    with refused("max_video_frames"):
        media(video_part("data:video/jpeg;base64," + "AAAA," * 10**6))


def test_the_server_takes_the_same_options_as_a_request():
    using = builder(mm_processor_kwargs='{"size": {"longest_edge": 784}, "max_frames": 4, "do_sample_frames": true}')
    assert media(video_part(clip()), using).grid[:3] == (2, 2, 2)
    with pytest.raises(StartupError, match="fps or nframes"):
        builder(mm_processor_kwargs={"fps": 1, "nframes": 4})


def test_the_work_of_decoding_counts_the_frames_between_those_sampled():
    one_key_frame = encoded(numbered_frames(120), **{"x264-params": "keyint=999:scenecut=0"})
    assert media(video_part(one_key_frame, nframes=4)).decoded_frames == 91
    assert media(video_part(encoded(numbered_frames(120), "mov", "mjpeg"), nframes=4)).decoded_frames == 4
