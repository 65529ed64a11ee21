"""The bookkeeping of the embedding cache. The tensors themselves live on the ranks."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vl_engine.protocol.request import Media


@dataclass(eq=False)
class EmbeddingEntry:
    """One image or video on its way from a file, through pixels, to embeddings."""

    key: bytes
    tokens: int
    frames: int  # a still image, its tiles, or a video's frame pairs
    frame_patches: int
    patch_weight: float = 1.0  # see `VisionConfig.patch_weight`
    holders: int = 0
    pixels: Any = None  # the decoded clip, from when it has been loaded until it has been encoded
    encoded_frames: int = 0
    alone: bool = False  # it was in a batch that ran out of memory, and now gets the smallest batches
    load_s: float = 0.0
    encode_s: float = 0.0

    @property
    def frame_work(self) -> float:
        """In weighted patches."""
        return self.frame_patches * self.patch_weight

    @property
    def ready(self) -> bool:
        return self.encoded_frames == self.frames


class EmbeddingCache:
    """Bounded in tokens. One sequence that needs more than the bound may exceed it while no other holds anything."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: dict[bytes, EmbeddingEntry] = {}
        self.tokens = 0
        self.to_load: list[EmbeddingEntry] = []  # new entries
        self.to_drop: list[bytes] = []  # keys whose tensors the ranks must free
        self._idle: OrderedDict[bytes, EmbeddingEntry] = OrderedDict()  # next to be evicted first
        self._held_tokens = 0

    def can_hold(self, media: Iterable[Media]) -> bool:
        extra = {item.key: item.grid.tokens for item in media if item.key in self._idle or item.key not in self.entries}
        return not extra or not self._held_tokens or self._held_tokens + sum(extra.values()) <= self.capacity

    def hold(self, media: Iterable[Media]) -> list[tuple[EmbeddingEntry, bool]]:
        """Returns each item's entry, and whether it is new. Room is made only once all of them are safe."""
        held = []
        for item in media:
            if is_new := item.key not in self.entries:
                grid = item.grid
                self.entries[item.key] = EmbeddingEntry(
                    item.key, grid.tokens, grid.t, grid.h * grid.w, item.patch_weight
                )
                self.tokens += grid.tokens
                self.to_load.append(self.entries[item.key])
            self.share(self.entries[item.key])
            held.append((self.entries[item.key], is_new))
        self._make_room()
        return held

    def share(self, entry: EmbeddingEntry) -> None:
        if not entry.holders:
            self._idle.pop(entry.key, None)
            self._held_tokens += entry.tokens
        entry.holders += 1

    def release(self, entry: EmbeddingEntry) -> None:
        entry.holders -= 1
        if entry.holders:
            return
        self._held_tokens -= entry.tokens
        if entry.ready:
            self._idle[entry.key] = entry
            self._make_room()
        else:
            self._remove(entry)

    def discard(self, key: bytes) -> None:
        """Forgets an embedding that may be bad, unless a sequence still holds it."""
        if entry := self._idle.pop(key, None):
            self._remove(entry)

    def evict_idle(self) -> bool:
        """Frees every embedding that no sequence holds. Returns whether there was one."""
        idle = list(self._idle)
        for key in idle:
            self.discard(key)
        return bool(idle)

    def take_dropped(self) -> list[bytes]:
        dropped, self.to_drop = self.to_drop, []
        return dropped

    def take_new(self) -> list[EmbeddingEntry]:
        new, self.to_load = self.to_load, []
        return new

    def leaks(self) -> list[str]:
        """What is amiss, given that no sequence and no encoder batch is left."""
        entries = self.entries.values()
        if held := sum(bool(entry.holders) or not entry.ready or entry.key not in self._idle for entry in entries):
            return [f"{held} embeddings are still held"]
        if self._held_tokens or self.tokens != sum(entry.tokens for entry in entries):
            return ["the embedding cache has miscounted its tokens"]
        return []

    def _make_room(self) -> None:
        while self.tokens > self.capacity and self._idle:
            self._remove(self._idle.popitem(last=False)[1])

    def _remove(self, entry: EmbeddingEntry) -> None:
        del self.entries[entry.key]
        self.tokens -= entry.tokens
        entry.pixels = None
        if entry.encoded_frames:
            self.to_drop.append(entry.key)
