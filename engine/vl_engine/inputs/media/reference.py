"""How a prompt names one image, document or video."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from vl_engine.inputs.media import sources
from vl_engine.inputs.media.options import MediaOptions


@dataclass(frozen=True)
class MediaRef:
    """An image or a video that a prompt refers to, before it is fetched.

    An image may turn out to have many pages, or to be an animation and so a video.
    """

    kind: Literal["image", "video"]
    source: Any  # a URL, a path, bytes, a PIL image or an array; for a video, also a list of those as its frames
    options: MediaOptions
    param: str
    is_file_part: bool = False

    @classmethod
    def of(cls, kind: Literal["image", "video"], source: Any, options: MediaOptions, param: str) -> Self:
        """Takes two more forms of a video apart: a data URL of frames, and a pair of frames and their metadata."""
        if kind == "video" and isinstance(source, str):
            source = sources.listed_frames(source, options.frame_cap) or source
        elif kind == "video" and isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping):
            source, options = source[0], options.with_metadata(source[1], param)
        return cls(kind, source, options, param)

    @property
    def is_frame_list(self) -> bool:
        return self.kind == "video" and (isinstance(self.source, list | tuple) or hasattr(self.source, "ndim"))
