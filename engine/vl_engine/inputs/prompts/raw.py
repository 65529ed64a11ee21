"""A raw prompt, and its media in the form of vLLM's `multi_modal_data`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.inputs.media.options import PromptOptions
from vl_engine.inputs.media.reference import MediaRef
from vl_engine.protocol.fields import as_object


@dataclass(frozen=True)
class RawPrompt:
    """Text or token ids that no chat template is applied to.

    It holds one placeholder for each image and video or, as transformers' processor writes it, one for each token.
    """

    content: str | Sequence[int]
    media: Sequence[MediaRef] = ()
    cache_salt: str | None = None
    regions_media_index: Any = None  # as the caller gave it
    end_user: str = ""  # different ones share none of it, since no system prompt can be told apart


def read_media_data(data: Any, options: PromptOptions) -> list[MediaRef]:
    """The images in order, and then the videos in order."""
    given = as_object({} if data is None else data, "multi_modal_data")
    if given.keys() - {"image", "video"}:
        raise RequestError("multi_modal_data may hold image and video only.", "multi_modal_data")
    images, videos = given.get("image", []), given.get("video", [])
    images = images if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 else [images]
    if not isinstance(videos, list) or (videos and _is_frame(videos[0])):
        videos = [videos]
    options.check_videos(len(videos))
    still = replace(options.image, as_video=None)  # the prompt has an image's placeholder for it
    return [
        *(MediaRef("image", image, still, f"multi_modal_data.image[{i}]") for i, image in enumerate(images)),
        *(
            MediaRef.of("video", v, options.of("video", i), f"multi_modal_data.video[{i}]")
            for i, v in enumerate(videos)
        ),
    ]


def repeat_for_pages(
    token_ids: list[int], counts: Sequence[int], placeholder: int, start: int = -1, end: int = -1
) -> list[int]:
    """Where each file has one placeholder, repeats it for each page, with any `start` and `end` markers around it."""
    if token_ids.count(placeholder) != len(counts):
        return token_ids
    repeated, remaining = [], iter(counts)
    for position, token in enumerate(token_ids):
        repeated.append(token)
        if token == placeholder:
            is_marked = token_ids[position - 1 : position + 2] == [start, token, end]
            repeated += ([end, start, token] if is_marked else [token]) * (next(remaining) - 1)
    return repeated


def _is_frame(value: Any) -> bool:
    return hasattr(value, "getpixel") or getattr(value, "ndim", 0) == 3
