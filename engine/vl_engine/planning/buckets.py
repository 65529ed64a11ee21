"""The sizes that get a CUDA graph. A larger step keeps the device busy for longer than the host takes to launch it."""

import bisect
from collections.abc import Sequence

from vl_engine.planning.limits import EngineLimits

CHUNKS_IN_A_GRAPH = 8

_DECODES = (1, 2, 4, 8, *range(16, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_MIXED_TOKENS = (16, 32, 64, 96, 128, *range(192, 513, 64))
# A graph's number of decodes fixes how attention splits their contexts, so a few decodes get a graph of their own.
_MIXED_DECODES = (8, 64, 256)
_PATCHES = (256, 512, 1024, 1536, 2048)


def decode_buckets(limits: EngineLimits) -> list[int]:
    """The tokens of a step that only decodes: one for each sequence, and those of the drafts."""
    return _up_to(_DECODES, limits.max_logits)


def mixed_buckets(limits: EngineLimits) -> list[tuple[int, int]]:
    """The tokens, and the decodes among them, of a step with prefill chunks."""
    tokens, decodes = _up_to(_MIXED_TOKENS, limits.step_tokens), _up_to(_MIXED_DECODES, limits.max_seqs)
    return sorted({(size, min(count, size)) for size in tokens for count in decodes})


def most_rows(limits: EngineLimits) -> int:
    """The tokens of the largest step, with a graph's padding."""
    return max(limits.step_tokens, *decode_buckets(limits), *(tokens for tokens, _ in mixed_buckets(limits)))


def vision_buckets(limits: EngineLimits) -> list[int]:
    """The patches of an encoder batch."""
    tile = limits.tile_patches
    return _up_to(range(tile, max(_PATCHES[-1], tile) + 1, tile) if tile else _PATCHES, limits.step_patches)


def _up_to(sizes: Sequence[int], most: int) -> list[int]:
    """With the first that is at least `most`."""
    return list(sizes[: bisect.bisect_left(sizes, most) + 1])
