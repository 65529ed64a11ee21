"""Finds the picture of each place that an answer names, and puts the place in the pixels of the original."""

from collections.abc import Sequence
from typing import Any

from vl_engine.errors import RequestError
from vl_engine.frontend.notations import AnswerReader, Mention
from vl_engine.models.family import ModelFamily
from vl_engine.outputs import Region
from vl_engine.protocol.request import Media, Prompt

# A request's regions are repeated for each of several pictures only while that makes at most this many.
_MAX_REPEATED = 20_000

_Scale = tuple[tuple[int, int], tuple[int, int]]  # a picture's width and height: in the model's units, and in pixels


def region_media(prompt: Prompt, asked: Any) -> list[int]:
    """The caller's regions_media_index, an index or a list of them, as a list. It is empty if there is none."""
    if asked is None:
        return []
    count = len(prompt.media)
    indices = asked if isinstance(asked, list | tuple) else [asked]
    if not indices or not all(type(index) is int and -count <= index < count for index in indices):
        raise RequestError(
            f"regions_media_index must be an index among the prompt's {count} image(s) and video(s), counted "
            "from 0, or a list of such indices.",
            "regions_media_index",
        )
    return list(dict.fromkeys(index % count for index in indices))


def find_regions(
    text: str, prompt: Prompt, family: ModelFamily, indices: Sequence[int] = (), choices: int = 1
) -> list[Region]:
    """Any model may write any of the notations; its family says what the numbers count.

    `indices` are from `region_media`, and `choices` is the request's `n`.
    """
    if not (media := prompt.media):
        return []
    answer = AnswerReader(text)
    if len(indices) > 1 and len(answer.mentions) * len(indices) * choices > _MAX_REPEATED:
        indices = ()
    scales = [(family.box_extent(item), item.original_size) for item in media]
    common_scale = scales[0] if len(set(scales)) == 1 else None
    pictures, regions = _Pictures(media, indices, answer.page_breaks), []
    for mention in answer.mentions:
        kind, label, time = mention.kind, mention.label, mention.time
        for index in (known := pictures.of(mention)):
            regions.append(Region(kind, label, _in_pixels(mention, scales[index]), index, media[index].page, time))
        if not known:
            pixels = _in_pixels(mention, common_scale) if common_scale else ()
            regions.append(Region(kind, label, pixels, None, None, time))
    order = {index: place for place, index in enumerate(indices)}
    return sorted(regions, key=lambda region: order.get(region.media_index or 0, len(order)))


class _Pictures:
    """Tells which of the prompt's pictures a mention is in, where the answer or the caller says so."""

    def __init__(self, media: Sequence[Media], asked: Sequence[int], page_breaks: int) -> None:
        self._asked = asked or ([0] if len(media) == 1 else [])
        self._images = [index for index, item in enumerate(media) if item.kind == "image"]
        self._videos = [index for index, item in enumerate(media) if item.kind == "video"]
        self._paged = 0 < page_breaks == len(self._images) - 1

    def of(self, mention: Mention) -> Sequence[int]:
        if mention.image is not None and 0 <= mention.image < len(self._images):
            return [self._images[mention.image]]
        if self._paged:
            return [self._images[mention.page_breaks]]
        if self._asked:
            return self._asked
        if mention.is_action:
            return self._images[-1:]
        return self._videos if mention.time is not None and len(self._videos) == 1 else []


def _in_pixels(mention: Mention, scale: _Scale) -> tuple[float, ...]:
    extent, size = scale
    fractions = [min(max(number / extent[i % 2], 0.0), 1.0) for i, number in enumerate(mention.numbers)]
    if mention.kind == "box":
        (left, right), (top, bottom) = sorted(fractions[::2]), sorted(fractions[1::2])
        fractions = [left, top, right, bottom]
    return tuple(round(fraction * size[i % 2], 1) for i, fraction in enumerate(fractions))
