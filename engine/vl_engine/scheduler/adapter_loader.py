"""Plans adapters' way from their files, through host memory, to the device's slots, while the steps go on."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from vl_engine.errors import EngineError
from vl_engine.protocol.step import AdapterResult, AdapterWork, StepInputs
from vl_engine.scheduler.adapters import AdapterQueue
from vl_engine.scheduler.embeddings import EmbeddingEntry
from vl_engine.scheduler.sequence import Sequence


class AdapterLoader:
    """`on_ready` gets each sequence whose adapter has a slot."""

    def __init__(self, queue: AdapterQueue, on_ready: Callable[[Sequence], None]) -> None:
        self.queue, self._on_ready = queue, on_ready
        self._files: dict[bytes, str] = {}  # that are being read, by digest
        self._unreadable: list[bytes] = []  # which the ranks have yet to drop

    @property
    def busy(self) -> bool:
        return bool(self._files or self._unreadable or self.queue.waiting)

    def plan(self) -> AdapterWork | None:
        if not self.busy:
            return None
        installs = []
        for digest, slot in self.queue.assign():
            if slot.digest == digest:
                self._start(digest, slot.index)
            else:
                installs.append((digest, slot.index))
        dropped, wanted = self.queue.to_stage()
        for digest in dropped:
            self._files.pop(digest, None)
        self._files |= {adapter.digest: adapter.file for adapter in wanted}
        dropped, self._unreadable = dropped + self._unreadable, []
        return AdapterWork(installs, dropped, wanted) if installs or dropped or self._files else None

    def commit(self, work: AdapterWork, result: AdapterResult) -> Iterator[tuple[Sequence, EngineError]]:
        """Yields the sequences that must fail."""
        waiting = self.queue.waiting
        for (digest, slot), installed in zip(work.installs, result.installed, strict=True):
            if installed:
                self._start(digest, slot)
            else:
                self.queue.slots[slot].digest = b""
                yield from _failures(waiting[digest], "does not fit in the device's memory")
        for digest, succeeded in result.read.items():
            if (file := self._files.pop(digest, None)) is None:
                continue
            if succeeded:
                self.queue.on_host[digest] = True
            else:  # those with another copy of the file try that one
                del self.queue.on_host[digest]
                self._unreadable.append(digest)
                same_file = [each for each in waiting.get(digest, []) if each.adapter and each.adapter.file == file]
                yield from _failures(same_file, "could not be read")

    def with_one_encoder(self, wanted: list[EmbeddingEntry]) -> tuple[list[EmbeddingEntry], int]:
        """The entries that need the same vision encoder as the first, and its adapter's slot, or -1 for the base's."""
        if not wanted:
            return wanted, -1
        adapted = {
            entry: (sequence.adapter.vision_digest, slot)
            for sequence, slot in self.queue.slot_of.items()
            if sequence.adapter and sequence.adapter.changes_vision
            for _, entry in sequence.held
        }
        base = b"", -1
        digest, slot = adapted.get(wanted[0], base)
        return [entry for entry in wanted if adapted.get(entry, base)[0] == digest], slot

    def with_slots(self, inputs: StepInputs) -> StepInputs:
        adapted = {sequence.batch_slot: slot for sequence, slot in self.queue.slot_of.items()}
        slots = [adapted.get(batch_slot, -1) for batch_slot in inputs.batch_slots.tolist()] if adapted else [-1]
        if max(slots) < 0:
            return inputs
        return replace(inputs, adapter_slots=np.repeat(slots, np.diff(inputs.query_starts)))

    def _start(self, digest: bytes, slot: int) -> None:
        for sequence in self.queue.start(digest, self.queue.slots[slot]):
            self._on_ready(sequence)


def _failures(sequences: list[Sequence], cause: str) -> list[tuple[Sequence, EngineError]]:
    return [(each, EngineError(f"The adapter {each.adapter.name!r} {cause}.")) for each in sequences if each.adapter]
