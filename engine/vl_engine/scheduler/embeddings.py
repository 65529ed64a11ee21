"""The bookkeeping of the embedding cache. The tensors themselves live on the ranks.

The encoder takes a still image, a tile or a frame pair by itself, so each is a *piece* with a tensor of its own. Pieces
with equal pixels are encoded and stored once, whichever images and videos they are in.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vl_engine.protocol.prefix import fingerprint
from vl_engine.protocol.request import Media, Span

_IDLE_ENTRIES_PER_PIECE = 2  # an entry whose pieces are all others' takes no tokens, so their number is bounded too


class Need(NamedTuple):
    """An image or video, from the first of its pieces that the prefix cache does not cover."""

    media: Media
    first: int = 0

    @property
    def tokens(self) -> int:
        return (self.media.grid.t - self.first) * self.media.grid.piece_tokens


def needs_of(spans: Iterable[Span], computed: int) -> list[Need]:
    """One for each image or video that reaches past the tokens that are `computed`."""
    needs: dict[bytes, Need] = {}
    for span in spans:
        if span.end > computed:
            first = (span.first_row + max(computed - span.start, 0)) // span.media.grid.piece_tokens
            if span.media.key not in needs or first < needs[span.media.key].first:
                needs[span.media.key] = Need(span.media, first)
    return list(needs.values())


@dataclass(eq=False)
class Piece:
    key: bytes
    tokens: int
    pixels: Any  # until it has been encoded
    ready: bool = False  # its tensor is on the ranks, or will be when the planned steps have run
    advertised: bytes = b""  # the latest of the `Media.piece_keys` that it has come with, by which routers know it
    entries: set["EmbeddingEntry"] = field(default_factory=set)

    def set_ready(self, ready: bool) -> None:
        for entry in self.entries if ready != self.ready else ():
            entry.missing += -1 if ready else 1
        self.ready = ready


@dataclass(eq=False)
class EmbeddingEntry:
    """One image or video on its way from a file, through pixels, to embeddings."""

    key: bytes  # the `Media.key`
    first: int  # the first of the item's pieces that it has
    tokens: int
    piece_tokens: int
    piece_patches: int
    patch_weight: float = 1.0  # see `VisionConfig.patch_weight`
    piece_keys: tuple[bytes, ...] = ()  # those of its `Media`, from `first` on
    holders: int = 0
    pieces: list[Piece] = field(default_factory=list)  # in order, once it has been decoded
    missing: int = 0  # distinct pieces that are not ready
    alone: bool = False  # it was in a batch that ran out of memory, and now gets the smallest batches
    load_s: float = 0.0
    encode_s: float = 0.0

    @property
    def piece_work(self) -> float:
        """In weighted patches."""
        return self.piece_patches * self.patch_weight

    @property
    def work_left(self) -> float:
        return self.piece_work * (self.missing if self.pieces else self.tokens // self.piece_tokens)

    @property
    def ready(self) -> bool:
        return bool(self.pieces) and not self.missing


class EmbeddingCache:
    """Bounded in tokens. One sequence that needs more than the bound may exceed it while no other holds anything."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: dict[bytes, list[EmbeddingEntry]] = {}  # by key; those of one item begin at different pieces
        self.pieces: dict[bytes, Piece] = {}
        self.tokens = 0  # of the pieces
        self.to_load: list[EmbeddingEntry] = []  # new entries
        self.to_drop: list[bytes] = []  # pieces whose tensors the ranks must free
        self._idle: OrderedDict[EmbeddingEntry, None] = OrderedDict()  # next to be evicted first
        self._held_tokens = 0  # as if no two entries shared a piece

    def __iter__(self) -> Iterator[EmbeddingEntry]:
        return (entry for entries in self.entries.values() for entry in entries)

    @property
    def advertised(self) -> frozenset[int]:
        """The fingerprints of the items, and of their frame pairs."""
        pairs = (piece.advertised for piece in self.pieces.values() if piece.advertised)
        return frozenset(map(fingerprint, (*self.entries, *pairs)))

    def take_new(self) -> list[EmbeddingEntry]:
        new, self.to_load = self.to_load, []
        return new

    def take_dropped(self) -> list[bytes]:
        dropped, self.to_drop = self.to_drop, []
        return dropped

    def can_hold(self, needs: Iterable[Need]) -> bool:
        found = (self._find(need) or need for need in needs)
        extra = sum(each.tokens for each in found if isinstance(each, Need) or not each.holders)
        return not extra or not self._held_tokens or self._held_tokens + extra <= self.capacity

    def entry_for(self, need: Need) -> tuple[EmbeddingEntry, bool]:
        """The entry, which the caller must `hold` at once, and whether it is new."""
        if entry := self._find(need):
            return entry, False
        media, grid = need.media, need.media.grid
        sizes = need.tokens, grid.piece_tokens, grid.h * grid.w, media.patch_weight
        entry = EmbeddingEntry(media.key, need.first, *sizes, media.piece_keys[need.first :])
        self.entries.setdefault(media.key, []).append(entry)
        self.to_load.append(entry)
        return entry, True

    def hold(self, entry: EmbeddingEntry) -> None:
        if not entry.holders:
            self._idle.pop(entry, None)
            self._held_tokens += entry.tokens
        entry.holders += 1

    def add_pieces(self, entry: EmbeddingEntry, decoded: Sequence[tuple[bytes, Any]]) -> None:
        """Takes each piece's key and pixels. Room is made only now, when the pieces that it can reuse are safe."""
        for key, pixels in decoded:
            if key not in self.pieces:
                self.pieces[key] = Piece(key, entry.piece_tokens, pixels)
                self.tokens += entry.piece_tokens
            self.pieces[key].entries.add(entry)
            entry.pieces.append(self.pieces[key])
        for piece, key in zip(entry.pieces, entry.piece_keys, strict=False):
            piece.advertised = key
        entry.missing = sum(not piece.ready for piece in set(entry.pieces))
        self._make_room()

    def release(self, entry: EmbeddingEntry) -> None:
        entry.holders -= 1
        if entry.holders:
            return
        self._held_tokens -= entry.tokens
        if entry.ready:
            self._idle[entry] = None
            self._make_room()
        else:
            self._remove(entry)

    def discard(self, key: bytes) -> None:
        """Forgets an item's embeddings, which may be bad, but for those that a sequence still holds."""
        pieces = (piece for entry in self.entries.get(key, ()) for piece in entry.pieces)
        affected = {entry for piece in pieces for entry in piece.entries}
        for entry in [entry for entry in self._idle if entry in affected]:
            self._remove(entry)

    def evict_idle(self) -> bool:
        """Frees every embedding that no sequence holds. Returns whether there was one."""
        idle = list(self._idle)
        for entry in idle:
            self._remove(entry)
        return bool(idle)

    def leaks(self) -> list[str]:
        """What is amiss, given that no sequence and no encoder batch is left."""
        if held := sum(bool(entry.holders) or not entry.ready or entry not in self._idle for entry in self):
            return [f"{held} embeddings are still held"]
        used = {piece for entry in self for piece in entry.pieces}
        if self._held_tokens or self.tokens != sum(piece.tokens for piece in used):
            return ["the embedding cache has miscounted its tokens"]
        return []

    def _find(self, need: Need) -> EmbeddingEntry | None:
        return next((entry for entry in self.entries.get(need.media.key, ()) if entry.first <= need.first), None)

    def _make_room(self) -> None:
        idle = self._idle
        while idle and (self.tokens > self.capacity or len(idle) > _IDLE_ENTRIES_PER_PIECE * len(self.pieces)):
            self._remove(next(iter(idle)))

    def _remove(self, entry: EmbeddingEntry) -> None:
        self._idle.pop(entry, None)
        self.entries[entry.key].remove(entry)
        if not self.entries[entry.key]:
            del self.entries[entry.key]
        for piece in dict.fromkeys(entry.pieces):
            piece.entries.remove(entry)
            if not piece.entries:
                del self.pieces[piece.key]
                self.tokens -= piece.tokens
                piece.pixels = None
                if piece.ready:
                    self.to_drop.append(piece.key)
