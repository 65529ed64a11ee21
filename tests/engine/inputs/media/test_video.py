import asyncio
import contextlib
import io
import pickle
import re
import threading
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.engine.inputs.media.files import (
    QUADRANTS,
    encoded,
    frame_numbers,
    gif,
    numbered_frames,
    quadrant_colours,
    quadrants,
    saved,
    video_with_a_latin_1_tag,
)
from tests.engine.inputs.shorthand import as_url, builder, chat, media, processor, refused, user, video_part
from vl_engine import RequestError
from vl_engine.config.input_settings import InputSettings
from vl_engine.inputs import isolation
from vl_engine.inputs.media.container import sample_video
from vl_engine.inputs.media.options import MediaOptions

CONTAINERS = {
    "mp4": {"g": "12"},
    "mp4 with open GOPs": {"x264-params": "open-gop=1:keyint=12:scenecut=0:bframes=3:b-adapt=0"},
    "mp4 with sound": {"audio_s": 5},
    "fragmented mp4": {"g": "12", "mux": {"movflags": "frag_keyframe+empty_moov"}},
    "mov": {"format": "mov", "codec": "libx265", "x265-params": "keyint=12:log-level=none:pools=none"},
    "webm": {"format": "webm", "codec": "libvpx-vp9", "g": "12", "cpu-used": "8"},
    "av1": {"codec": "libsvtav1", "g": "12", "preset": "12"},
    "mjpeg": {"format": "mov", "codec": "mjpeg"},
    "vp8": {"format": "webm", "codec": "libvpx", "g": "12"},
    "live webm": {"format": "webm", "codec": "libvpx", "mux": {"live": "1"}},
    "mkv": {"format": "matroska", "g": "12", "audio_s": 5},
    "avi": {"format": "avi", "codec": "mpeg4"},
    "h264 avi": {"format": "avi", "x264-params": "keyint=12:bframes=2:b-adapt=0"},
}


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    """Saves starting a process for each file. The tests of the limits and of LLM go through the real one."""
    monkeypatch.setattr(isolation, "run_isolated", lambda _, *arguments, **limits: sample_video(*arguments))


@cache
def clip(name="mp4", count=100, rate=30):
    return encoded(numbered_frames(count), rate=rate, **CONTAINERS[name])


def assert_sampled_as_by_transformers(data, count, rate, fps):
    from transformers.video_utils import VideoMetadata

    metadata = VideoMetadata(total_num_frames=count, fps=float(rate))
    metadata.frames_indices = processor().video_processor.sample_frames(metadata, fps=fps).tolist()
    found = pickle.loads(pickle.dumps(media(video_part(data, fps=fps))))
    assert frame_numbers(found.source.load()) == metadata.frames_indices
    assert found.grid.t == len(metadata.frames_indices) // 2
    assert found.seconds_per_grid == pytest.approx(2 / metadata.sampled_fps, rel=1e-9)


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("fps", [1, 4, 30])
def test_every_container_gives_the_frames_that_transformers_samples(name, fps):
    assert_sampled_as_by_transformers(clip(name), 100, 30, fps)


@pytest.mark.parametrize("name", ["mp4", "webm"])
@pytest.mark.parametrize("count, rate", [(120, Fraction(30000, 1001)), (120, 30), (3, 24), (7, 1)])
def test_odd_rates_and_short_clips(name, count, rate):
    assert_sampled_as_by_transformers(clip(name, count, rate), count, rate, 2)


def test_a_gif_is_a_video_too():
    assert_sampled_as_by_transformers(gif(numbered_frames(50), 100), 50, 10, 2)


def test_one_frame_is_repeated_to_make_a_pair():
    assert frame_numbers(media(video_part(clip(count=1))).source.load()) == [0, 0]


def test_a_tag_need_not_be_utf_8():
    assert frame_numbers(media(video_part(video_with_a_latin_1_tag(numbered_frames(4)))).source.load()) == [0, 1, 2, 3]


def test_a_variable_rate_is_sampled_by_time():
    times = [i / 30 for i in range(30)] + [1, 2.5] + [3 + i / 30 for i in range(30)]
    found = media(video_part(encoded(numbered_frames(62), times=times)))
    assert frame_numbers(found.source.load()) == [0, 15, 30, 30, 30, 31, 32, 47]
    assert found.seconds_per_grid == pytest.approx(1, abs=0.01)


def test_a_gif_frame_lasts_as_long_as_it_is_shown():
    found = media(video_part(gif(numbered_frames(3), [500, 500, 2000])))
    assert (frame_numbers(found.source.load()), found.seconds_per_grid) == ([0, 1, 2, 2, 2, 2], 1)


def test_frames_that_an_edit_list_hides_are_left_out():
    times = [(i - 20) / 30 for i in range(80)]
    found = media(video_part(encoded(numbered_frames(80), times=times)))
    assert frame_numbers(found.source.load()) == [20, 35, 50, 65]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_rotation_is_applied(degrees, mirrored):
    data = encoded([np.asarray(quadrants())] * 4, turn=(degrees, mirrored))
    expected = np.rot90(QUADRANTS, degrees // 90)[:, :: -1 if mirrored else 1]
    found = media(video_part(data))
    assert found.original_size == ((56, 112) if degrees % 180 else (112, 56))
    assert np.abs(quadrant_colours(found.source.load()[0]) - expected).max() < 8


def test_a_transparent_gif_lies_on_white():
    frames = [Image.new("RGBA", (56, 56)) for _ in range(2)]
    frames[1].putpixel((0, 0), (9, 9, 9, 255))
    data = saved(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=100, disposal=2)
    assert media(video_part(data)).source.load()[:, :, 1:].min() == 255


@pytest.mark.parametrize(
    "server, options, frames",
    [
        ({}, {}, 6),
        ({"mm_processor_kwargs": {"fps": 6}}, {}, 20),
        ({}, {"nframes": 11}, 10),
        ({}, {"fps": 30, "max_frames": 8}, 8),
        ({}, {"min_frames": 12}, 12),
        ({"max_video_frames": 16}, {"fps": 30, "max_frames": 64}, 16),
    ],
)
def test_frame_counts_and_their_true_spacing(server, options, frames):
    found = media(video_part(clip(), **options), builder(**server))
    assert (2 * found.grid.t, found.seconds_per_grid) == (frames, pytest.approx(100 / 30 / found.grid.t))


def test_frames_are_scaled_to_fit_the_context_unless_a_size_is_asked_for():
    data = encoded(numbered_frames(8, 1280, 720), rate=2, preset="ultrafast")
    assert media(video_part(data)).grid[:3] == (4, 40, 72)  # at most 768 tokens a pair
    assert media(video_part(data, max_pixels=10**6)).grid[:3] == (4, 52, 92)
    assert media(video_part(data, total_pixels=400 * 784)).grid[:3] == (4, 14, 26)
    short = builder(max_model_len=1000)
    assert 600 < len(chat(user(video_part(data), video_part(data)), short).token_ids) < 1000
    with refused("Lower max_pixels or fps"):
        media(video_part(data, max_pixels=10**6), short)


def test_the_key_follows_the_frames_sampled():
    keys = [media(video_part(clip(), fps=fps)).key for fps in (2, 2.1, 4)]
    assert keys[0] == keys[1] != keys[2]


def test_a_file_is_opened_once_for_each_tenant(monkeypatch):
    using = builder()
    first = media(video_part(clip()), using)
    monkeypatch.setattr(isolation, "run_isolated", lambda *_, **__: 1 / 0)
    assert media(video_part(clip()), using) == first
    with pytest.raises(ZeroDivisionError):
        media(video_part(clip()), using, tenant="other")


def test_a_list_of_frames_is_used_whole_and_padded_to_pairs():
    urls = [as_url(saved(Image.fromarray(frame))) for frame in numbered_frames(5)]
    found = media({"type": "video", "video": urls, "fps": 4})
    assert (frame_numbers(found.source.load()), found.seconds_per_grid) == ([0, 1, 2, 3, 4, 4], 0.5)
    assert found.key != media({"type": "video", "video": urls[::-1], "fps": 4}).key
    with refused("one size"):
        media({"video": [*urls, as_url(saved(quadrants()))]})
    with refused("not a readable", "messages[0].content[0].video[1]"):
        media({"video": [urls[0], as_url(b"text")]})
    with refused("from 1 to 768 frames"):
        media({"video": []})


def test_a_script_s_own_file_stays_on_disk(tmp_path):
    path = tmp_path / "clip.mp4"
    path.write_bytes(clip())
    found = media({"video": path}, builder(trusted=True, max_media_bytes=100))
    assert len(pickle.dumps(found.source)) < 1000 and path.read_bytes() not in pickle.dumps(found)
    assert frame_numbers(found.source.load()) == [0, 16, 33, 50, 66, 83]
    sent = media(video_part(path.as_uri()), builder(allowed_local_media_path=str(tmp_path)))
    path.unlink()
    assert (sent.key, frame_numbers(sent.source.load())) == (found.key, [0, 16, 33, 50, 66, 83])


@pytest.mark.parametrize("name", ["mp4", "webm", "mkv", "avi", "gif"])
def test_a_truncated_video_is_refused(name):
    data = gif(numbered_frames(50), 100) if name == "gif" else clip(name)
    with refused("truncated|not a readable", "messages[0].content[0].video_url"):
        media(video_part(data[: len(data) * 2 // 3 - 5])).source.load()


def test_a_gif_may_lack_its_trailer_or_be_padded_but_not_end_within_a_frame():
    data = gif(numbered_frames(4), 500)
    assert frame_numbers(media(video_part(data[:-1])).source.load()) == [0, 1, 2, 3]
    arguments = (
        MediaOptions(resize_rule=None, temporal_patch_size=2, max_frame_pixels=768 * 784, cap=10**6, min_pixels=784),
        InputSettings(),
        "video",
    )
    assert sample_video(data + b"\0\0\r\n", *arguments).seconds == 2
    accepted = {}
    for length in range(len(data)):
        with contextlib.suppress(RequestError):
            accepted[length] = sample_video(data[:length], *arguments).seconds
    # A GIF states no length, so one that is cut between two frames is a shorter GIF.
    frame_ends = [*(match.start() for match in re.finditer(b"!\xf9\4", data)), len(data) - 1][1:]
    assert accepted == dict(zip(frame_ends, (0.5, 1, 1.5, 2), strict=True))


def test_long_videos_do_not_delay_reading_an_image_or_a_short_video(monkeypatch):
    release, long = threading.Event(), clip(count=101)

    def index(_, content, *arguments, seconds, **limits):
        if content == long and seconds < 5:
            raise TimeoutError
        assert content != long or release.wait(60)
        return sample_video(content, *arguments)

    async def scenario():
        waiting = [asyncio.create_task(using.chat(user(video_part(long)), cache_salt=str(i))) for i in range(16)]
        await using.chat(user(video_part(clip()), {"image": quadrants()}))
        assert not any(task.done() for task in waiting)
        release.set()
        assert [prompt.media[0].grid.t for prompt in await asyncio.gather(*waiting)] == [3] * 16

    monkeypatch.setattr(isolation, "run_isolated", index)
    using = builder()
    asyncio.run(scenario())


def test_a_truncated_mp4_whose_index_comes_first_is_refused(tmp_path):
    options = {"movflags": "faststart"}
    with av.open(io.BytesIO(clip())) as source, av.open(tmp_path / "a.mp4", "w", options=options) as target:
        stream = target.add_stream_from_template(source.streams[0])
        for packet in list(source.demux())[:-1]:
            packet.stream = stream
            target.mux(packet)
    data = (tmp_path / "a.mp4").read_bytes()
    assert media(video_part(data)).grid.t == 3
    with refused("truncated"):
        media(video_part(data[:-1000]))


def test_other_containers_and_codecs_are_refused():
    with refused("not a readable MP4"):
        media(video_part(encoded(numbered_frames(4), "mpegts")))
    with refused("must be H.264"):
        media(video_part(encoded(numbered_frames(4), "matroska", "ffv1")))


def test_a_playlist_cannot_open_another_file_or_url(tmp_path, site, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(clip())
    site.files["/other.mp4"] = clip()
    playlists = {
        "a.ffconcat": "ffconcat version 1.0\nfile other.mp4\n",
        "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{site.url}/other.mp4\n#EXT-X-ENDLIST\n",
    }
    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        for source in (as_url(text.encode()), str(tmp_path / name)):
            with refused("not a readable MP4"):
                media(video_part(source), builder(trusted=True))
    assert not site.requests


@pytest.mark.parametrize("name", ["mp4", "webm", "avi", "gif"])
def test_a_mutated_video_is_refused_or_decodes_to_its_grid(name):
    data = gif(numbered_frames(8), 100) if name == "gif" else clip(name, 8)
    small = builder(max_image_pixels=10**5, max_video_frames=8)

    @given(st.randoms(use_true_random=False))
    @settings(max_examples=60)
    def check(random):
        changed = bytearray(data)
        for _ in range(4):
            changed[random.randrange(len(data))] = random.randrange(256)
        with contextlib.suppress(RequestError):
            found = media(video_part(bytes(changed)), small)
            assert found.seconds_per_grid > 0
            assert found.source.load().shape == (2 * found.grid.t, 3, 14 * found.grid.h, 14 * found.grid.w)

    check()
