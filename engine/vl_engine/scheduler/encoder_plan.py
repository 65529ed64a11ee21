"""Packs pieces into encoder batches, deals them to ranks, and spreads a large one over several steps."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from vl_engine.protocol.step import EncoderItem
from vl_engine.scheduler.embeddings import EmbeddingEntry, Piece


def pack(wanted: Sequence[EmbeddingEntry], budget: int, ranks: int) -> dict[EncoderItem, EmbeddingEntry]:
    """Takes pieces in order while they fit `budget` patches a rank; each goes to the rank with the least work.

    Each comes once, with the first entry that wants it. A rank with nothing else takes a piece of any size. An entry
    marked `alone` shares its batch with no other, and gives each rank one piece.
    """
    if wanted and wanted[0].alone:
        wanted, budget = wanted[:1], 0
    else:
        wanted = [entry for entry in wanted if not entry.alone]
    chosen: dict[Piece, EmbeddingEntry] = {}
    total = 0
    for piece, entry in _missing_pieces(wanted):
        total += _budgeted_patches(entry)
        if total > budget * ranks and len(chosen) >= ranks:
            break
        chosen[piece] = entry
    while (rank_of := _deal(chosen, budget, ranks)) is None:
        chosen.popitem()
    return {EncoderItem(piece.key, piece.tokens, rank_of[piece]): entry for piece, entry in chosen.items()}


def _missing_pieces(wanted: Sequence[EmbeddingEntry]) -> Iterator[tuple[Piece, EmbeddingEntry]]:
    seen: set[Piece] = set()
    for entry in wanted:
        for piece in entry.pieces:
            if not piece.ready and piece not in seen:
                seen.add(piece)
                yield piece, entry


def _deal(pieces: Mapping[Piece, EmbeddingEntry], budget: int, ranks: int) -> dict[Piece, int] | None:
    """Each piece's rank, or None if a rank with several would be over its budget."""
    loads, rank_of = [0] * ranks, {}
    for piece in sorted(pieces, key=lambda piece: -_budgeted_patches(pieces[piece])):  # largest first balances best
        rank, patches = loads.index(min(loads)), _budgeted_patches(pieces[piece])
        if loads[rank] and loads[rank] + patches > budget:
            return None
        loads[rank] += patches
        rank_of[piece] = rank
    return rank_of


def blocks_per_step(items: Mapping[EncoderItem, EmbeddingEntry], budget: int, depth: int) -> int:
    """How many of the encoder's blocks a step may run, so that the busiest rank stays within its budget."""
    loads: Counter[int] = Counter()
    for item, entry in items.items():
        loads[item.rank] += _budgeted_patches(entry)
    return max(min(depth * budget // max(loads.values()), depth), 1)


def _budgeted_patches(entry: EmbeddingEntry) -> int:
    """Of one piece. A large one counts by its time, and a small one by its memory, which the budget bounds too."""
    return max(entry.piece_patches, round(entry.piece_work))
