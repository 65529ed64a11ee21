"""Reads an animated WebP, PNG or AVIF as a video, with Pillow. The functions are those of `container`."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from vl_engine.config.input_settings import InputSettings
from vl_engine.inputs.media.image import animation_frames, read_image_file
from vl_engine.inputs.media.options import Colour, MediaOptions
from vl_engine.inputs.media.pixels import FrameFlattener
from vl_engine.inputs.media.repair import repaired
from vl_engine.inputs.media.timeline import LONGEST_LAST_FRAME_S, Timeline, VideoSampling, too_long, too_many_pixels

_MILLISECOND = Fraction(1, 1000)
_NO_DURATION_MS, _DEFAULT_DURATION_MS = 10, 100  # browsers give the second to a frame that states at most the first


def sample_video(content: bytes | Path, options: MediaOptions, settings: InputSettings, param: str) -> VideoSampling:
    """It decodes every frame, since only then does Pillow tell its duration."""
    picture = read_image_file(_read(content), settings, param)
    if picture.frames * picture.size[0] * picture.size[1] > settings.max_video_pixels:
        raise too_many_pixels(settings, param)
    starts = [0]
    for frame in animation_frames(picture.data, picture.frames, param):
        duration = round(frame.info.get("duration", 0))
        starts.append(starts[-1] + (duration if duration > _NO_DURATION_MS else _DEFAULT_DURATION_MS))
        if starts[-2] * _MILLISECOND > settings.max_video_seconds:
            raise too_long(settings, param)
    end = min(starts[-1], starts[-2] + 1000 * LONGEST_LAST_FRAME_S)
    timeline = dataclasses.replace(Timeline.of(starts[:-1], end, _MILLISECOND, None, []), is_animation=True)
    sampling = timeline.sampling(picture.size, picture.orientation, options, settings.max_video_frames, param)
    numbers = {start: number for number, start in enumerate(starts)}
    return dataclasses.replace(sampling, frames=tuple((numbers[start], 0) for start, _ in sampling.frames))


def decode_frames(
    content: bytes | Path, sampling: VideoSampling, background: Colour, param: str
) -> Iterator[np.ndarray | None]:
    """In `sampling`, a frame's timestamp is its number."""
    wanted, flatten = Counter(number for number, _ in sampling.frames), FrameFlattener(sampling.orientation, background)
    for number, frame in enumerate(animation_frames(repaired(_read(content)), max(wanted) + 1, param)):
        yield from [flatten(frame)] * wanted[number] if number in wanted else [None]


def _read(content: bytes | Path) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()
