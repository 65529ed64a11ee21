"""Videos, as files or as lists of frames. Their frames are decoded when they are needed, and resized one by one."""

import hashlib
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.children import ChildCrashError
from vl_engine.inputs.isolation import IsolatedRunner
from vl_engine.inputs.media.image import Picture
from vl_engine.inputs.media.options import CONTRASTING, Colour, MediaOptions, Size
from vl_engine.inputs.media.pixels import resize, resized
from vl_engine.inputs.media.sources import head
from vl_engine.inputs.media.timeline import Timeline, VideoSampling
from vl_engine.protocol.request import Resize

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

_QUICK_S = 1.0  # of CPU time; starting a child takes a third of it
_INDEX_MEMORY = 512 * 2**20  # bytes, beyond the file's own
_CACHED_SAMPLINGS = 256  # samplings, of at most max_video_frames frames each
_ANIMATION_SIGNATURE = re.compile(rb"\x89PNG|RIFF....WEBP|....ftypavi[fs]", re.DOTALL)  # FFmpeg reads GIFs


class _VideoSource(ABC):
    def load(self) -> "Tensor":
        video = self.load_while(lambda: True)
        assert video is not None
        return video

    @abstractmethod
    def load_while(self, wanted: Callable[[], bool]) -> "Tensor | None": ...


@dataclass(frozen=True)
class FrameList(_VideoSource):
    """The pixel source of a video that was given as frames."""

    pictures: tuple[Picture, ...]  # whole pairs
    size: Size
    via: Size | None = None  # a size that each is resized to first

    def load_while(self, wanted: Callable[[], bool]) -> "Tensor | None":
        frames = (picture.pixels() for picture in self.pictures)
        if self.via:
            frames = (resized(pixels, Resize(self.via)) for pixels in frames)
        return _stack(frames, len(self.pictures), self.size, wanted)

    def from_frame(self, first: int) -> Self:
        return replace(self, pictures=self.pictures[first:])


@dataclass(frozen=True)
class SampledVideo(_VideoSource):
    """The pixel source of a video file."""

    content: bytes | Path  # a path only where the engine runs on the caller's machine
    sampling: VideoSampling
    size: Size
    param: str
    background: Colour = CONTRASTING

    def load_while(self, wanted: Callable[[], bool]) -> "Tensor | None":
        frames = _decode_frames(self.content, self.sampling, self.background, self.param)
        return _stack(frames, len(self.sampling.frames), self.size, wanted)

    def from_frame(self, first: int) -> Self:
        """A transparent frame's background depends on the frames before it, so those are not left out."""
        frames = self.sampling.frames[first if self.sampling.is_opaque else 0 :]
        return replace(self, sampling=replace(self.sampling, frames=frames))


def _reader_of(content: bytes | Path) -> str:
    """The module that has `sample_video` and `decode_frames` for a file. It is imported only where they run."""
    return f"{__package__}.{'animation' if _ANIMATION_SIGNATURE.match(head(content, 12)) else 'container'}"


def first_frame(content: bytes | Path, sampling: VideoSampling, background: Colour, param: str) -> np.ndarray:
    return next(frame for frame in _decode_frames(content, sampling, background, param) if frame is not None)


def _decode_frames(
    content: bytes | Path, sampling: VideoSampling, background: Colour, param: str
) -> Iterator[np.ndarray | None]:
    return pkgutil.resolve_name(f"{_reader_of(content)}:decode_frames")(content, sampling, background, param)


def sample_listed(frames: Sequence[T], options: MediaOptions, param: str) -> tuple[list[T], list[float], float]:
    """The frames of a list that the model sees, the second of each, and how many of them there are in a second."""
    rate = options.sample_fps or options.metadata.rate(len(frames), param) or options.fps
    if options.video_start or options.video_end is not None:
        raise RequestError(f"{param} is a list of frames, which video_start and video_end do not cut.", param)
    times = options.metadata.times(len(frames), rate)
    if not options.do_sample_frames:
        return list(frames), times, rate
    timeline = Timeline(list(range(len(frames))), Fraction(len(frames)), 1 / Fraction(rate), True, [])
    sampled = [index for index, _ in timeline.sample(options, options.frame_cap)]
    return [frames[index] for index in sampled], [times[index] for index in sampled], len(sampled) / timeline.seconds


def file_digest(content: bytes | Path) -> bytes:
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class VideoSampler:
    """Picks the frames of video files, and caches the result.

    Each new file is opened in a child process, because the tables of a 2 KB MP4 can make its demuxer fill gigabytes.
    """

    def __init__(self, settings: InputSettings) -> None:
        self._settings = settings
        self._runner = IsolatedRunner("vl-video-index", _QUICK_S)
        self._cache: dict[tuple[bytes, MediaOptions], VideoSampling] = {}  # least recently used first

    async def sample(self, content: bytes | Path, name: bytes, options: MediaOptions, param: str) -> VideoSampling:
        """`name` stands for the content in the cache."""
        key = (name, options)
        cached = self._cache.pop(key, None)
        sampling = self._cache[key] = cached or await self._open(content, options, param)
        if len(self._cache) > _CACHED_SAMPLINGS:
            del self._cache[next(iter(self._cache))]
        return sampling

    async def _open(self, content: bytes | Path, options: MediaOptions, param: str) -> VideoSampling:
        seconds = self._settings.video_index_timeout_s
        memory = _INDEX_MEMORY + (len(content) if isinstance(content, bytes) else 0)
        arguments = (content, options, self._settings, param)
        try:
            sampling, _ = await self._runner.run(
                f"{_reader_of(content)}:sample_video", *arguments, seconds=seconds, memory=memory
            )
        except TimeoutError:
            raise RequestError(f"{param} was not read in {seconds:g} seconds (video_index_timeout_s).", param) from None
        except ChildCrashError:
            raise RequestError(f"{param} is damaged, or takes over {memory >> 20} MiB to open.", param) from None
        return sampling


def _stack(frames: Iterable[np.ndarray | None], count: int, size: Size, wanted: Callable[[], bool]) -> "Tensor | None":
    import torch

    video, index = torch.empty(count, size[1], size[0], 3, dtype=torch.uint8).permute(0, 3, 1, 2), 0
    for pixels in frames:
        if not wanted():
            return None
        if pixels is not None:
            video[index] = resize(pixels, size)[0]
            index += 1
    return video
