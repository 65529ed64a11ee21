"""Parses `mm_processor_kwargs` and `media_io_kwargs`, which have the same keys in a setting and in a request."""

import math
import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from vl_engine.config.declaration import Parser, integer, number, one_of, switch, table, text

_fps = number(above=0.001, at_most=1000)
_PAGE_RUN = re.compile(r"([0-9]{1,9})( ?[-\N{EN DASH}] ?([0-9]{0,9}))?")
_MAX_PAGES_CHARACTERS = 8192


def _seconds(value: Any) -> float:
    try:
        return 0.0 if value == 0 else number()(value)
    except ValueError:
        raise ValueError("must be a number of seconds, at least 0") from None


def _or_unlimited(parse: Parser) -> Parser:
    """vLLM writes "no limit" as -1."""
    return lambda value: -1 if str(value) in ("-1", "-1.0") else parse(value)


def _always(state: bool) -> Parser:
    """A switch of transformers' processor that is accepted only in the position that changes nothing."""

    def parse(value: Any) -> bool:
        if switch(value) != state:
            raise ValueError(f"is supported only as {str(state).lower()}")
        return state

    return parse


def _colour(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple) and len(value) == 3 and all(type(c) is int and 0 <= c <= 255 for c in value):
        return tuple(value)
    raise ValueError("must be a list of three whole numbers from 0 to 255")


def _indices(value: Any) -> tuple[int, ...]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and all(type(index) is int for index in value):
        return tuple(value)
    raise ValueError("must be a list of whole numbers")


def page_ranges(value: Any) -> str:
    """Page numbers, runs of them or "all", in the form "1-3,7,10-"."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value[: _MAX_PAGES_CHARACTERS + 1] if isinstance(value, list | tuple | range) else [value]
    written = ",".join(str(item) if isinstance(item, str | Integral) else "?" for item in items)
    if len(written) > _MAX_PAGES_CHARACTERS:
        raise ValueError(f'must be at most {_MAX_PAGES_CHARACTERS} characters long; write runs of pages as "1-50"')
    runs = []
    for run in ["1-"] if written.strip().lower() == "all" else written.split(","):
        match = _PAGE_RUN.fullmatch(run.strip())
        if not match or not 0 < int(match[1]) <= int(match[3] or match[1]):
            raise ValueError('must be page numbers counted from 1, such as 3, [1, 3] or "1-3,7,10-", or "all"')
        runs.append(match[1] + (f"-{match[3]}" if match[2] else ""))
    return ",".join(runs)


# Those of qwen-vl-utils and those for documents, which a content part may have too.
PART_OPTIONS: dict[str, Parser] = {
    **dict.fromkeys(("min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"), integer()),
    **dict.fromkeys(("nframes", "min_frames", "max_frames"), integer()),
    **dict.fromkeys(("fps", "sample_fps"), _fps),
    **dict.fromkeys(("video_start", "video_end"), _seconds),
    "pages": page_ranges,
    "dpi": number(at_most=2400),
}
_TRANSFORMERS_OPTIONS: dict[str, Parser] = {
    "size": table(shortest_edge=integer(), longest_edge=integer(), min_pixels=integer(), max_pixels=integer()),
    "num_frames": integer(),
    "do_sample_frames": switch,
    "do_resize": switch,
    "do_image_splitting": switch,
    "max_image_size": table(longest_edge=integer()),
    **dict.fromkeys(("do_rescale", "do_normalize", "do_convert_rgb"), _always(True)),
    "truncation": _always(False),
    "use_fast": switch,  # the pixels are the same either way
}
_AREAS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
KIND_KEYS = {"image": "images_kwargs", "video": "videos_kwargs"}  # of the options for one kind of media


def _processor_options(**more: Parser) -> Parser:
    read = table(**PART_OPTIONS, **_TRANSFORMERS_OPTIONS, **more)

    def parse(value: Any) -> dict[str, Any]:
        return {"nframes" if name == "num_frames" else name: item for name, item in read(value).items()}

    return parse


def with_size_as_areas(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Parsed kwargs, with `size` as min_pixels and max_pixels. Despite their names, Qwen's edges are areas."""
    given = {name: with_size_as_areas(item) if name in KIND_KEYS.values() else item for name, item in kwargs.items()}
    return {_AREAS.get(name, name): item for name, item in (given.pop("size", {}) | given).items()}


processor_kwargs = _processor_options(**dict.fromkeys(KIND_KEYS.values(), _processor_options()))

# What a video's frames were taken from, if they come already decoded.
FRAME_METADATA: dict[str, Parser] = {
    "fps": _or_unlimited(_fps),
    "total_num_frames": number(at_most=2**53),  # qwen-vl-utils computes it, so it may have a fraction
    "frames_indices": _indices,
    "duration": _seconds,
    "do_sample_frames": switch,
}
io_kwargs = table(
    image=table(rgba_background_color=_colour, image_mode=one_of("rgb")),
    video=table(
        num_frames=_or_unlimited(integer()),
        min_frames=integer(),
        max_frames=integer(),
        **FRAME_METADATA,
        # These choose and tune one of vLLM's decoders. There is one decoder here.
        video_backend=one_of("opencv", "qwen2_vl", "pyav", "torchcodec", "pynvvideocodec", "deepstream"),
        **dict.fromkeys(("backend", "seek_mode", "device"), text),
        **dict.fromkeys(("num_ffmpeg_threads", "hw_decoders", "pool_size"), integer(0)),
        **dict.fromkeys(("max_duration", "timeout_sec"), number(above=-math.inf)),
        frame_recovery=switch,
    ),
)
