"""Each limit at ten times its value, in a process whose memory and CPU time are capped."""

import json
import os
import pickle
import struct
import subprocess
import sys

import pytest
from PIL import Image

from tests.engine.inputs.media.files import encoded, gif, numbered_frames, png, saved
from tests.engine.inputs.shorthand import as_url, image_part, user, video_part

CAPPED = """
import asyncio, json, pickle, resource, sys
import pillow_heif
from vl_engine import RequestError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_engine.config.settings import EngineSettings
from vl_engine.checkpoints.tokenizer import Tokenizer

def status(name):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(name))

checkpoint = Checkpoint(sys.argv[1])
tokenizer, cases, results = Tokenizer(checkpoint), pickle.load(sys.stdin.buffer), {}
resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for name, (messages, settings) in cases.items():
    builder = PromptBuilder(EngineSettings(model="tiny", **settings), checkpoint, tokenizer)
    before = status("VmHWM")
    try:
        asyncio.run(builder.chat(messages))
        outcome = "accepted"
    except RequestError as error:
        outcome = str(error)
    results[name] = outcome, status("VmHWM") - before, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
print(json.dumps(results))
"""
SMALL = Image.new("RGB", (16, 16))


def patched(data, marker, offset, format, *values):
    """The file with a field overwritten, `offset` bytes from the first `marker`."""
    changed = bytearray(data)
    struct.pack_into(format, changed, data.index(marker) + offset, *values)
    return bytes(changed)


def mp4_that_claims(samples):
    """A few kilobytes whose tables describe that many one-byte frames."""
    data = encoded(numbered_frames(4), bf="0")
    data = patched(data, b"stsz", 8, ">2I", 1, samples)
    data = patched(data, b"stts", 12, ">I", samples)
    return patched(data, b"stsc", 16, ">I", samples)


def oversized(folder):
    """By name: the parts, the settings that differ from the defaults, and the words of the refusal."""
    with (folder / "large").open("wb") as file:
        file.truncate(10 * 128 * 2**20)
    local, few_pixels = {"allowed_local_media_path": str(folder)}, {"max_image_pixels": 10_000}
    tiny, clip, large_frames = as_url(saved(SMALL)), encoded(numbered_frames(40)), numbered_frames(2, 320, 320)
    headers = {
        "PNG": png(40_000, 30_000),
        "JPEG": patched(saved(SMALL, "JPEG"), b"\xff\xc0", 5, ">2H", 30_000, 40_000),
        "GIF": patched(saved(SMALL, "GIF"), b"GIF", 6, "<2H", 40_000, 30_000),
        "BMP": patched(saved(SMALL, "BMP"), b"BM", 18, "<2I", 40_000, 30_000),
        "TIFF": patched(saved(SMALL, "TIFF"), b"\0\1\4\0", 8, "<I", 75_000_000),
    }
    square = Image.new("RGB", (320, 320))
    return {
        **{f"{name} pixels": ([image_part(data)], {}, "max_image_pixels") for name, data in headers.items()},
        **{
            f"{name} pixels": ([image_part(saved(square, name, speed=10))], few_pixels, "max_image_pixels")
            for name in ("WEBP", "AVIF", "HEIF")
        },
        "aspect ratio": ([image_part(png(20_000, 10))], {}, "max_aspect_ratio"),
        "image file bytes": ([image_part("large")], local, "max_media_bytes"),
        "video file bytes": ([video_part("large")], local, "max_media_bytes"),
        "data URL bytes": ([image_part(bytes(10**7))], {"max_media_bytes": 10**6}, "max_media_bytes"),
        "images": ([image_part(tiny)] * 1000, {}, "limit_mm_per_prompt"),
        "videos": ([video_part(clip)] * 40, {}, "limit_mm_per_prompt"),
        "listed frames": ([{"video": [tiny] * 7680}], {}, "max_video_frames"),
        "sampled frames": ([video_part(clip, nframes=7680)], {}, "max_video_frames"),
        "duration": ([video_part(encoded(numbered_frames(2), times=[0, 36_000]))], {}, "max_video_seconds"),
        "GIF duration": ([video_part(gif(numbered_frames(60), 600_000))], {}, "max_video_seconds"),
        "video pixels": ([video_part(clip)], {"max_video_pixels": 4 * 64 * 32}, "max_video_pixels"),
        "MP4 frame pixels": ([video_part(encoded(large_frames))], few_pixels, "max_image_pixels"),
        "WebM frame pixels": ([video_part(encoded(large_frames, "webm", "libvpx"))], few_pixels, "max_image_pixels"),
        "GIF frame pixels": ([video_part(headers["GIF"])], {}, "max_image_pixels"),
        "MP4 tables": ([video_part(mp4_that_claims(36_000_000))], {}, "over 512 MiB"),
        "index time": ([video_part(clip)], {"video_index_timeout_s": 0.001}, "video_index_timeout_s"),
        "text": (["word " * 10**6], {}, "max_model_len"),
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_times_each_limit_is_refused_in_little_memory(tiny_checkpoint, tmp_path):
    cases = oversized(tmp_path)
    child = subprocess.run(
        [sys.executable, "-c", CAPPED, tiny_checkpoint],
        input=pickle.dumps({name: (user(*parts), settings) for name, (parts, settings, _) in cases.items()}),
        stdout=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        check=True,
    )
    results = json.loads(child.stdout)
    assert results.keys() == cases.keys()
    assert not {name: words for name, (words, *_) in results.items() if cases[name][2] not in words}
    assert not {name: growth for name, (_, growth, _) in results.items() if growth > 50 * 2**20}
    assert max(child_peak for *_, child_peak in results.values()) < 2**30
