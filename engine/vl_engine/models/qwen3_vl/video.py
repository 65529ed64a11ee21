"""A video in a prompt: the size of its frames, and the timestamp that stands before each pair of them."""

from vl_engine.models.family import TextCodec
from vl_engine.models.qwen.config import TEMPORAL_PATCH_SIZE
from vl_engine.models.qwen.resize import smart_resize
from vl_engine.protocol.request import Media, Span


def resize_frames(
    size: tuple[int, int], frames: int, min_pixels: int, max_pixels: int, token_side: int, frame_cap: int | None
) -> tuple[int, int]:
    """The bounds are on all the frames together. Some fine-tunes also set `frame_cap`, the pixels of one."""
    if min(size) < token_side:
        scale = token_side / min(size)
        size = int(size[0] * scale), int(size[1] * scale)
    if frame_cap:
        max_pixels = frames * max(min(frame_cap, max_pixels // frames), 1)
    return smart_resize(size, min_pixels, max_pixels, token_side, frames)


def pair_spans(video: Media) -> list[Span]:
    """One for each frame pair, not placed yet."""
    size = video.grid.tokens // video.grid.t
    return [Span(0, video, range(first, first + size)) for first in range(0, video.grid.tokens, size)]


def timestamps(video: Media) -> list[str]:
    firsts, seconds = (video.frame_times[index::TEMPORAL_PATCH_SIZE] for index in range(TEMPORAL_PATCH_SIZE))
    return [f"<{(first + second) / 2:.1f} seconds>" for first, second in zip(firsts, seconds, strict=True)]


def append_text(token_ids: list[int], text: str, tokenizer: TextCodec) -> None:
    """Tokenises `text` together with what precedes it: in "Watch:<0.2 seconds>", ":<" is one token.

    No token spans the end of a word or of a special token, so the ids up to the last of those stay.
    """
    start, specials = len(token_ids), set(tokenizer.special_ids.values())
    while start and token_ids[start - 1] not in specials:
        spelled = tokenizer.token_bytes(token_ids[start - 1])
        if not spelled or spelled[-1:].isalnum():
            break
        start -= 1
    try:
        before = b"".join(map(tokenizer.token_bytes, token_ids[start:])).decode()
    except UnicodeDecodeError:  # a caller's own ids need not spell whole characters
        start, before = len(token_ids), ""
    token_ids[start:] = tokenizer.encode_plain(before + text)
