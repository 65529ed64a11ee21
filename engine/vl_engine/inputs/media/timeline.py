"""Which of a video's frames the model sees."""

import dataclasses
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
from PIL import Image

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media.options import MediaOptions, Size

LONGEST_LAST_FRAME_S = 5  # of an animation, where a long one is only the pause before it starts again


@dataclass(frozen=True)
class VideoSampling:
    """A video file's size and length, and the frames that were sampled from it."""

    size: Size  # upright, and with square pixels
    orientation: Image.Transpose | None
    frames: tuple[tuple[int, int], ...]  # the timestamp of each, and the packet at which its decoding starts
    seconds: float  # of the part that they were sampled from
    decoded_frames: int  # at most
    times: tuple[float, ...]  # the second at which each appears in the whole video
    digests: tuple[bytes, ...] = ()  # of each, if the file's format allows: see packet_digests.py
    is_opaque: bool = False


@dataclass(frozen=True)
class Timeline:
    """When a video's frames appear, according to its index."""

    timestamps: list[int]  # when each frame appears, in ticks, in order
    ticks: Fraction  # from the first frame's start to the last one's end
    tick: Fraction  # seconds
    constant_rate: bool
    key_frames: list[tuple[int, int]]  # the timestamp and the packet number of each key frame, in order
    lead: Fraction = Fraction(0)  # ticks, from when the first frame appears to the start
    is_animation: bool = False  # then each frame may be a picture of its own, such as a slide

    @classmethod
    def of(
        cls,
        timestamps: Sequence[int],
        end: int,
        tick: Fraction,
        rate: Fraction | None,
        key_frames: Sequence[tuple[int, int]],
    ) -> Self:
        """`end` and the frame `rate` are what the file claims; either may be missing or rounded."""
        timestamps = sorted(set(timestamps))
        start, count = timestamps[0], len(timestamps)
        mean_gap = Fraction(timestamps[-1] - start, count - 1) if count > 1 else Fraction(max(end - start, 1))
        held = end - timestamps[-1]  # the last frame's own time, or nothing if the file does not say
        for gap in (1 / (rate * tick) if rate else mean_gap, mean_gap):
            step, slack = float(gap), min(1, float(gap) / 4)  # timestamps are rounded to a tick
            if held <= step + slack and all(
                abs(timestamp - start - i * step) <= slack for i, timestamp in enumerate(timestamps)
            ):
                return cls(timestamps, count * gap, tick, True, sorted(key_frames))
        return cls(
            timestamps,
            timestamps[-1] - start + (Fraction(held) if held > 0 else mean_gap),
            tick,
            False,
            sorted(key_frames),
        )

    @property
    def seconds(self) -> float:
        return float(self.ticks * self.tick)

    def second_of(self, timestamp: int) -> float:
        """When a frame appears. At a constant rate it is its index over the rate, rounded as in transformers."""
        if not self.constant_rate:
            return float((timestamp - self.timestamps[0]) * self.tick)
        return bisect_left(self.timestamps, timestamp) / float(len(self.timestamps) / (self.ticks * self.tick))

    def between(self, start_s: float, end_s: float | None) -> Self | None:
        """The part from one time to another, if there is one. At a constant rate it is cut as by qwen-vl-utils."""
        if not start_s and (end_s is None or end_s >= self.seconds):
            return self
        first, count = self.timestamps[0], len(self.timestamps)
        start, end = (min(Fraction(str(s)) / self.tick, self.ticks) for s in (start_s, end_s or self.seconds + 1))
        if self.constant_rate:
            gap = self.ticks / count
            kept = self.timestamps[-(-start // gap) : end // gap + 1]
            return dataclasses.replace(self, timestamps=kept, ticks=len(kept) * gap) if kept else None
        kept = self.timestamps[bisect_right(self.timestamps, first + start) - 1 :]
        # The first frame may have been on screen for a while already.
        return (
            dataclasses.replace(self, timestamps=kept, ticks=end - start, lead=first + start - kept[0])
            if end > start
            else None
        )

    def sampling(
        self, size: Size, orientation: Image.Transpose | None, options: MediaOptions, most_frames: int, param: str
    ) -> VideoSampling:
        if not (part := self.between(options.video_start, options.video_end)):
            raise RequestError(f"{param} lasts {self.seconds:g} seconds, and has no frame from video_start on.", param)
        frames = part.sample(options, most_frames)
        times = tuple(self.second_of(timestamp) for timestamp, _ in frames)
        return VideoSampling(size, orientation, frames, part.seconds, self.decoded_frames(frames), times)

    def decoded_frames(self, frames: Sequence[tuple[int, int]]) -> int:
        """About how many frames must be decoded for those of `sample`."""
        last = {key_packet: timestamp for timestamp, key_packet in frames}
        return sum(max(bisect_left(self.timestamps, timestamp) - packet, 0) + 1 for packet, timestamp in last.items())

    def sample(self, options: MediaOptions, max_frames: int) -> tuple[tuple[int, int], ...]:
        """Frames evenly spaced in time, whole pairs of them: see `VideoSampling.frames`.

        At a constant rate these are the frames that transformers samples. At a variable rate they are those on
        screen at the same moments, so a frame that is held for long appears more than once.
        """
        wanted = options.nframes or max(int(self.seconds * options.fps + 1e-9), options.min_frames)
        count = min(
            wanted, options.max_frames or max_frames, max_frames, len(self.timestamps) if self.constant_rate else wanted
        )
        pair = options.temporal_patch_size
        if options.rounds_frames_down and count > pair:
            count -= count % pair
        if options.samples_both_ends:
            indices = self._end_to_end(min(count, max_frames - max_frames % pair))
            indices += indices[-1:] * (-len(indices) % pair)
        else:
            indices = self._equal_parts(max(count - count % pair, pair))
        if self.is_animation and not options.nframes:
            every = list(range(len(self.timestamps)))
            every += every[-1:] * (-len(every) % pair)
            fits = len(self.timestamps) <= wanted and len(every) <= min(options.max_frames or max_frames, max_frames)
            if fits and (len(set(indices)) < len(self.timestamps) or len(indices) > 2 * len(every)):
                indices = every
        return tuple((self.timestamps[index], self._key_packet(self.timestamps[index])) for index in indices)

    def _equal_parts(self, count: int) -> list[int]:
        if self.constant_rate:
            return [i * len(self.timestamps) // count for i in range(count)]
        return [self._on_screen(i * self.ticks / count) for i in range(count)]

    def _end_to_end(self, count: int) -> list[int]:
        if self.constant_rate:
            return np.linspace(0, len(self.timestamps) - 1, count).round().astype(int).tolist()
        last = max(self.ticks - 1, Fraction(0))
        return [self._on_screen(i * last / max(count - 1, 1)) for i in range(count)]

    def _on_screen(self, ticks: Fraction) -> int:
        """The index of the frame that shows so long after the start."""
        return bisect_right(self.timestamps, self.timestamps[0] + self.lead + ticks + Fraction(1, 2)) - 1

    def _key_packet(self, timestamp: int) -> int:
        index = bisect_right(self.key_frames, timestamp, key=lambda key: key[0])
        return self.key_frames[index - 1][1] if index else 0


def too_long(settings: InputSettings, param: str) -> RequestError:
    return RequestError(
        f"{param} is longer than {settings.max_video_seconds:g} seconds (max_video_seconds). Send a part of it.", param
    )


def too_many_pixels(settings: InputSettings, param: str) -> RequestError:
    return RequestError(
        f"{param} has over {settings.max_video_pixels} pixels in all its frames (max_video_pixels). "
        "Shorten it or scale it down.",
        param,
    )
