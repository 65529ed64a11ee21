"""Decodes an image or a video into the pieces that the encoder takes one by one, and names each by its pixels."""

import hashlib
from collections.abc import Callable

from torch import Tensor

from vl_engine.models.interfaces import as_clip
from vl_engine.protocol.request import InterruptibleSource, Media, PixelSource, SeekableSource


def load_pieces(
    media: Media, source: PixelSource, first: int, wanted: Callable[[], bool]
) -> list[tuple[bytes, Tensor]]:
    """The key and the clip of each piece from `first` on, or none once `wanted` returns False."""
    depth = len(media.frame_times) // media.grid.t or 1  # frames in a piece
    if isinstance(source, SeekableSource):
        source = source.from_frame(first * depth)
    pixels = source.load_while(wanted) if isinstance(source, InterruptibleSource) else source.load()
    if pixels is None:
        return []
    if media.kind == "image" and media.grid.t == 1:  # its file tells it from other images at less cost
        return [(media.key, as_clip(pixels))]
    clips = as_clip(pixels[(first - media.grid.t) * depth :]).split(depth)
    return [(_key(clip, media.salt), clip) for clip in clips]


def _key(clip: Tensor, salt: bytes) -> bytes:
    digest = hashlib.sha256(repr((tuple(clip.shape), salt)).encode())
    digest.update(clip.numpy().data)
    return digest.digest()
