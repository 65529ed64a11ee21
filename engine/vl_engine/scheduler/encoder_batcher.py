"""Plans media's way from decoded pixels to cached embeddings, within a budget for each step."""

from vl_engine.protocol.stats import Counters
from vl_engine.protocol.step import EncoderBatch
from vl_engine.scheduler.embeddings import EmbeddingCache, EmbeddingEntry
from vl_engine.scheduler.encoder_plan import blocks_per_step, pack


class EncoderBatcher:
    """An entry is ready as soon as its last blocks are planned, so that the same step can prefill it.

    One that has run out of memory before is ready only once they have run.
    """

    def __init__(self, cache: EmbeddingCache, budget: int, depth: int, ranks: int, counters: Counters) -> None:
        self._cache, self._budget, self._depth, self._ranks, self._counters = cache, budget, depth, ranks, counters
        self.batch: EncoderBatch | None = None  # in progress
        # Its entries, held so that an abort cannot pull them from under it. Those of a batch that ran out of memory
        # are held until the next plan, by when the sequences that were preempted for it have taken them back.
        self._entries: dict[bytes, EmbeddingEntry] = {}

    @property
    def busy(self) -> bool:
        return bool(self._entries)

    def plan(self, wanted: list[EmbeddingEntry], adapter_slot: int = -1) -> EncoderBatch | None:
        """Continues the batch in progress, or starts one from `wanted` with the vision encoder of this adapter."""
        if not self.batch:
            self._release()
            if not wanted:
                return None
            items = pack(wanted, self._budget, self._ranks)
            self._entries = {item.key: self._cache.entries[item.key] for item in items}
            for entry in self._entries.values():
                self._cache.share(entry)
            self.batch = EncoderBatch(
                items, range(0), {key: e.pixels for key, e in self._entries.items()}, adapter_slot
            )
        first, count = (
            self.batch.blocks.stop,
            blocks_per_step(self.batch.items, self._entries, self._budget, self._depth),
        )
        self.batch = self.batch._replace(blocks=range(first, min(first + count, self._depth)))
        self._count_frames(self.batch, 1, alone=False)
        return self.batch

    def patches(self, batch: EncoderBatch) -> dict[EmbeddingEntry, float]:
        """Each entry's weighted patches, scaled by the share of the blocks that the step runs."""
        patches = dict.fromkeys(self._entries.values(), 0.0)
        for item in batch.items:
            entry = self._entries[item.key]
            patches[entry] += len(item.frames) * entry.frame_work * len(batch.blocks) / self._depth
        return patches

    def commit(self, batch: EncoderBatch) -> None:
        if batch.blocks.stop == self._depth:
            self._count_frames(batch, 1, alone=True)
            self._counters.encoder_batches += 1
            for entry in self._entries.values():
                if entry.ready:
                    entry.pixels = None
                    self._counters.encoded_media += 1
            self.batch = None
            self._release()

    def roll_back(self, batch: EncoderBatch) -> EmbeddingEntry | None:
        """After memory has run out, the idle embeddings are freed and each item is tried again alone.

        Returns the entry that is too large even so.
        """
        self._count_frames(batch, -1, alone=False)
        self._counters.out_of_memory += 1
        self.batch, first = None, self._entries[batch.items[0].key]
        too_large = not self._cache.evict_idle() and first.alone
        for entry in self._entries.values():
            entry.alone = True
        return first if too_large else None

    def _count_frames(self, batch: EncoderBatch, sign: int, alone: bool) -> None:
        for item in batch.items if batch.blocks.stop == self._depth else ():
            if (entry := self._entries[item.key]).alone == alone:
                entry.encoded_frames += sign * len(item.frames)

    def _release(self) -> None:
        for entry in self._entries.values():
            self._cache.release(entry)
        self._entries = {}
