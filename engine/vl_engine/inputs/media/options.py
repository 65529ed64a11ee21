"""The options that decide how an image is resized and a video is sampled, and the resizing rule itself."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from vl_engine.config.declaration import Parser, table
from vl_engine.config.media_kwargs import FRAME_METADATA, KIND_KEYS, PART_OPTIONS, io_kwargs, processor_kwargs
from vl_engine.errors import RequestError
from vl_engine.models.config import ClipLimits, ResizeRule
from vl_engine.models.family import ModelFamily
from vl_engine.protocol.fields import as_object
from vl_engine.protocol.request import Resize

Size = tuple[int, int]  # width and height
Colour = tuple[int, ...]  # red, green and blue, or CONTRASTING

OPTION_NAMES = frozenset(PART_OPTIONS)
LOW_DETAIL_PIXELS = 512 * 512
WHITE: Colour = (255, 255, 255)
CONTRASTING: Colour = ()  # as a background: one that is chosen for each picture

_PROCESSOR, _IO = "mm_processor_kwargs", "media_io_kwargs"
_SWITCHES = ("do_sample_frames", "do_image_splitting")


@dataclass(frozen=True)
class FrameMetadata:
    """What a caller says of the video that a list of frames was taken from."""

    fps: float | None = None
    total_num_frames: float | None = None
    duration: float | None = None  # seconds
    frames_indices: tuple[int, ...] | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        fps, indices = given.get("fps", -1), given.get("frames_indices")
        return cls(
            fps if fps > 0 else None,
            given.get("total_num_frames"),
            given.get("duration"),
            None if indices is None else tuple(indices),
        )

    def rate(self, frames: int, param: str) -> float | None:
        """The listed frames in each second, if that is known."""
        if self.frames_indices is not None and (listed := len(self.frames_indices)) != frames:
            raise RequestError(f"{param} has {frames} frames, but {listed} frames_indices.", param)
        if self.fps:
            return frames / (self.total_num_frames or frames) * self.fps
        if self.total_num_frames and not self.duration:
            raise RequestError(f"The metadata of {param} must give fps or duration beside total_num_frames.", param)
        return frames / self.duration if self.duration else None

    def times(self, frames: int, rate: float) -> list[float]:
        """The second of each listed frame in its video. `rate` spaces them evenly if their indices are not known."""
        if self.fps and self.frames_indices is not None and len(self.frames_indices) == frames:
            return [index / self.fps for index in self.frames_indices]
        return [index / rate for index in range(frames)]


@dataclass(frozen=True, kw_only=True)
class MediaOptions:
    """The server's options, overlaid with a request's and then with a content part's."""

    resize_rule: ResizeRule  # the model family's
    max_frame_pixels: int  # the model's default for a video's frame
    clip: ClipLimits | None = None  # the model's, for a video
    samples_both_ends: bool = False  # the model's: see `PixelConfig`
    rounds_frames_down: bool = False  # to whole pairs even then, as qwen-vl-utils does
    temporal_patch_size: int = 1  # the model's
    cap: int  # the server's max_pixels
    frame_cap: int = 768  # the server's max_video_frames
    min_pixels: int
    max_pixels: int | None = None  # None: the cap for an image, and max_frame_pixels for a frame
    resized_width: int | None = None
    resized_height: int | None = None
    do_image_splitting: bool = True  # into tiles, if the model has them
    total_pixels: int | None = None  # of a video's frame pairs together
    background: Colour = CONTRASTING  # behind transparent pixels
    pages: str | None = None  # as `page_ranges` gives them
    dpi: float | None = None  # of a PDF's page, before those bounds apply. None: 144, or more for a small page
    fps: float = 2.0
    nframes: int | None = None  # in place of fps
    min_frames: int = 4
    max_frames: int | None = None
    video_start: float = 0.0  # seconds
    video_end: float | None = None
    # Of a list of frames.
    sample_fps: float | None = None
    metadata: FrameMetadata = FrameMetadata()
    do_sample_frames: bool = False
    as_qwen_vl_utils: bool = False  # frames are resized twice, and one that fills the last pair has a time of its own
    as_video: "MediaOptions | None" = None  # of an image, in case it turns out to be an animation

    def overlaid(self, asked: Mapping[str, Any], param: str) -> Self:
        """With a content part's options."""
        options = self._with(_parsed(table(**PART_OPTIONS), asked, param), param)
        return dataclasses.replace(options, as_video=self.as_video.overlaid(asked, param)) if self.as_video else options

    def with_processor_kwargs(self, kwargs: Mapping[str, Any]) -> Self:
        """`kwargs` have been parsed."""
        given = {name: value for name, value in kwargs.items() if name in PART_OPTIONS or name in _SWITCHES}
        if kwargs.get("do_resize") is False:
            given |= {"min_pixels": 1, "max_pixels": self.cap}
        return self._with(given, _PROCESSOR)

    def with_kind_kwargs(self, kwargs: Mapping[str, Any]) -> Self:
        """`images_kwargs` or `videos_kwargs`. If the model bounds all of a video's frames together, so do these."""
        if not self.clip:
            return self.with_processor_kwargs(kwargs)
        rest = dict(kwargs)
        clip = dataclasses.replace(self.clip, min_pixels=rest.pop("min_pixels", self.clip.min_pixels))
        if "max_pixels" in rest:
            rest.setdefault("total_pixels", max(rest.pop("max_pixels") // self.temporal_patch_size, 1))
        return dataclasses.replace(self, clip=clip).with_processor_kwargs(rest)

    def with_io_kwargs(self, kwargs: Mapping[str, Any]) -> Self:
        """`kwargs` have been parsed. As in vLLM, the fewer frames win if both `num_frames` and `fps` are given."""
        video = kwargs.get("video", {})
        given = {name: video[name] for name in ("min_frames", "max_frames", "do_sample_frames") if name in video}
        count, fps = min(video.get("num_frames", 0), self.frame_cap), video.get("fps", 0)
        if "num_frames" in video or "fps" in video:
            most = min(count, given.get("max_frames", count)) if count > 0 else given.get("max_frames")
            given |= {"nframes": None, "max_frames": most}
        if fps > 0 and not video.get("do_sample_frames"):  # with that switch it is the rate of the listed frames
            given["fps"] = fps
        elif count > 0:
            given["nframes"] = count
        background = kwargs.get("image", {}).get("rgba_background_color", self.background)
        return dataclasses.replace(self, **given, background=background)

    def with_metadata(self, metadata: Mapping[str, Any], param: str) -> Self:
        """With the second half of a `(frames, metadata)` pair: a dict, or transformers' `VideoMetadata`."""
        fields = dict(metadata)
        given = _parsed(table(**FRAME_METADATA), {name: fields.get(name) for name in FRAME_METADATA}, param)
        sample = self.do_sample_frames or given.get("do_sample_frames", False)
        return dataclasses.replace(self, metadata=FrameMetadata.of(given), sample_fps=None, do_sample_frames=sample)

    def _with(self, given: dict[str, Any], param: str) -> Self:
        if ("resized_width" in given) != ("resized_height" in given):
            raise RequestError(f"{param} needs both resized_width and resized_height, or neither.", param)
        if "fps" in given and "nframes" in given:
            raise RequestError(f"{param} may have fps or nframes, but not both.", param)
        if given.get("min_pixels", 0) > given.get("max_pixels", math.inf):
            raise RequestError(f"In {param}, min_pixels must be at most max_pixels.", param)
        exact = given.get("resized_width", 0) * given.get("resized_height", 0)
        for name, pixels in (("min_pixels", given.get("min_pixels", 0)), ("the resized size", exact)):
            if pixels > self.cap:
                raise RequestError(f"In {param}, {name} must be at most {self.cap}, the server's max_pixels.", param)
        if exact and not 1 / 200 <= given["resized_width"] / given["resized_height"] <= 200:
            raise RequestError(f"In {param}, one resized side may be at most 200 times the other.", param)

        # What is asked for now overrules the inherited options that contradict it.
        if "fps" in given:
            given["nframes"] = None
        elif "nframes" in given:
            given.setdefault("max_frames", None)
        if "max_pixels" in given:
            given.setdefault("min_pixels", min(self.min_pixels, given["max_pixels"]))
        elif "min_pixels" in given and self.max_pixels:
            given["max_pixels"] = max(self.max_pixels, given["min_pixels"])
        options = dataclasses.replace(self, **given)
        if options.video_end is not None and options.video_end <= options.video_start:
            raise RequestError(f"In {param}, video_end must be later than video_start.", param)
        return options

    def image_resize(self, original: Size) -> Resize:
        resize = self._fit(original, self.max_pixels or self.cap)
        if resize.tile and self.resized_width and self.min_pixels > 1:  # by default, every picture would be enlarged
            return dataclasses.replace(self, min_pixels=1).image_resize(original)
        if resize.tile and not self.do_image_splitting:
            return dataclasses.replace(resize, size=(resize.tile, resize.tile))
        return resize

    def frame_size(self, original: Size, pairs: int, budget: int) -> Size:
        """`budget` is the default of total_pixels. It yields to a max_pixels that was asked for."""
        if self.clip:  # the timestamps take their part of the context first
            budget = max(budget - pairs * self.clip.timestamp_pixels, 1)
        total = self.total_pixels or (None if self.max_pixels else budget)
        if self.clip:
            return self._clip_frame_size(self.clip, original, self.temporal_patch_size * pairs, total)
        share = total // pairs if total else self.cap
        return self._fit(original, max(min(self.max_pixels or self.max_frame_pixels, share), self.min_pixels)).size

    def _clip_frame_size(self, clip: ClipLimits, original: Size, frames: int, total: int | None) -> Size:
        frame = self.max_pixels or self.cap
        most = math.inf if self.total_pixels else max(clip.max_pixels, frame)
        most = min(most, frames * frame, self.temporal_patch_size * total if total else math.inf)
        least = min(max(clip.min_pixels, frames * self.min_pixels), frames * self.cap)
        return clip.resize_rule(
            self._asked_size(original), frames, least, min(max(int(most), least), frames * self.cap)
        )

    def _fit(self, original: Size, max_pixels: int) -> Resize:
        return self.resize_rule(self._asked_size(original), self.min_pixels, min(max_pixels, self.cap))

    def _asked_size(self, original: Size) -> Size:
        return (self.resized_width, self.resized_height) if self.resized_width and self.resized_height else original


@dataclass(frozen=True)
class PromptOptions:
    """The options that a prompt's images and videos start from."""

    family: ModelFamily
    image: MediaOptions
    video: MediaOptions
    rates: tuple[Any, ...] | None = None  # an fps for each video, as qwen-vl-utils gives them

    def overlaid(self, processor: Mapping[str, Any], io: Mapping[str, Any]) -> Self:
        """With parsed `mm_processor_kwargs` and `media_io_kwargs`. The former win."""
        processor = self.family.processor_options(processor, self.image.cap)
        kinds = {
            kind: getattr(self, kind)
            .with_io_kwargs(io)
            .with_processor_kwargs(processor)
            .with_kind_kwargs(self.family.processor_options(processor.get(key, {}), self.image.cap))
            for kind, key in KIND_KEYS.items()
        }
        image, video = kinds["image"], kinds["video"]
        return dataclasses.replace(self, image=dataclasses.replace(image, as_video=video), video=video)

    def for_request(self, mm_processor_kwargs: Any, media_io_kwargs: Any) -> Self:
        asked = as_object({} if mm_processor_kwargs is None else mm_processor_kwargs, _PROCESSOR)
        io = _parsed(io_kwargs, as_object({} if media_io_kwargs is None else media_io_kwargs, _IO), _IO)
        rates = tuple(asked.pop("fps")) if isinstance(asked.get("fps"), list | tuple) else None
        options = self.overlaid(_parsed(processor_kwargs, asked, _PROCESSOR), io)
        video = dataclasses.replace(options.video, metadata=FrameMetadata.of(io.get("video", {})))
        return dataclasses.replace(options, video=video, rates=rates)

    def of(self, kind: Literal["image", "video"], videos_before: int) -> MediaOptions:
        if kind == "image":
            return self.image
        if self.rates is None or videos_before >= len(self.rates):  # `check_videos` refuses the latter
            return self.video
        return self.video.overlaid({"fps": self.rates[videos_before]}, _PROCESSOR)

    def check_videos(self, count: int) -> None:
        if self.rates is not None and len(self.rates) != count:
            raise RequestError(f"{_PROCESSOR}.fps must be a number, or a list with one for each video.", _PROCESSOR)


def _parsed(parse: Parser, value: Mapping[str, Any], param: str) -> dict[str, Any]:
    try:
        return parse(value)
    except ValueError as error:
        raise RequestError(f"{param} {error}" + ("" if str(error).endswith(("?", ".")) else "."), param) from None
