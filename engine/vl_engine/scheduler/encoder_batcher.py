"""Plans media's way from decoded pixels to cached embeddings, within a budget for each step."""

from vl_engine.protocol.stats import Counters
from vl_engine.protocol.step import EncoderBatch, EncoderItem
from vl_engine.scheduler.embeddings import EmbeddingCache, EmbeddingEntry
from vl_engine.scheduler.encoder_plan import blocks_per_step, pack


class EncoderBatcher:
    """A piece is ready as soon as its last blocks are planned, so that the same step can prefill it.

    One whose entry has run out of memory before is ready only once they have run.
    """

    def __init__(self, cache: EmbeddingCache, budget: int, depth: int, ranks: int, counters: Counters) -> None:
        self._cache, self._budget, self._depth, self._ranks, self._counters = cache, budget, depth, ranks, counters
        self.batch: EncoderBatch | None = None  # in progress
        # Its entries, held so that an abort cannot pull them from under it. Those of a batch that ran out of memory
        # are held until the next plan, by when the sequences that were preempted for it have taken them back.
        self._entries: dict[EncoderItem, EmbeddingEntry] = {}

    @property
    def busy(self) -> bool:
        return bool(self._entries)

    def plan(self, wanted: list[EmbeddingEntry], adapter_slot: int = -1) -> EncoderBatch | None:
        """Continues the batch in progress, or starts one from `wanted` with the vision encoder of this adapter."""
        if not self.batch:
            self._release()
            if not wanted:
                return None
            self._entries = pack(wanted, self._budget, self._ranks)
            for entry in self._entries.values():
                self._cache.hold(entry)
            pixels = {item.key: self._cache.pieces[item.key].pixels for item in self._entries}
            self.batch = EncoderBatch(list(self._entries), range(0), pixels, adapter_slot)
        first, count = self.batch.blocks.stop, blocks_per_step(self._entries, self._budget, self._depth)
        self.batch = self.batch._replace(blocks=range(first, min(first + count, self._depth)))
        for item, entry in self._entries.items():
            self._cache.pieces[item.key].set_ready(self.batch.blocks.stop == self._depth and not entry.alone)
        return self.batch

    def patches(self, batch: EncoderBatch) -> dict[EmbeddingEntry, float]:
        """Each entry's weighted patches, scaled by the share of the blocks that the step runs."""
        patches = dict.fromkeys(self._entries.values(), 0.0)
        for entry in self._entries.values():
            patches[entry] += entry.piece_work * len(batch.blocks) / self._depth
        return patches

    def commit(self, batch: EncoderBatch) -> None:
        if batch.blocks.stop == self._depth:
            for item in batch.items:
                piece = self._cache.pieces[item.key]
                piece.set_ready(True)
                piece.pixels = None
            self._counters.encoder_batches += 1
            self._counters.encoded_media += sum(entry.ready for entry in set(self._entries.values()))
            self.batch = None
            self._release()

    def roll_back(self, batch: EncoderBatch) -> EmbeddingEntry | None:
        """After memory has run out, the idle embeddings are freed and each item is tried again alone.

        Returns the entry that is too large even so.
        """
        for item in batch.items:
            self._cache.pieces[item.key].set_ready(False)
        self._counters.out_of_memory += 1
        self.batch, first = None, self._entries[batch.items[0]]
        too_large = not self._cache.evict_idle() and first.alone
        for entry in self._entries.values():
            entry.alone = True
        return first if too_large else None

    def _release(self) -> None:
        for entry in self._entries.values():
            self._cache.release(entry)
        self._entries = {}
