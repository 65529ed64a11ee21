"""Tells attention which of a step's decodes share keys. It follows the device's page table on the host."""

import numpy as np

from vl_engine.protocol.prefix import PAGE_SIZE
from vl_kernels.sharing import MIN_PREFIX, Group, choose_groups, sharing_table

_REMEMBERED_BATCHES = 2  # a step with prefill chunks has one for its last layer and one for the others


class SharedPrefixes:
    """Groups are looked for only when the batch changes, since a page that a sequence adds is its own."""

    def __init__(self, batch_slots: int, columns: int) -> None:
        self._table = np.zeros((batch_slots, columns), np.int32)
        self._compared = np.zeros(batch_slots, np.int64)  # each slot's columns that the remembered groups rest on
        # By the sequences' batch slots: their groups, and their sharing table for a step without drafts.
        self._remembered: dict[bytes, tuple[list[Group], np.ndarray | None]] = {}

    def update(self, updates: np.ndarray) -> None:
        """Takes a step's `table_updates`."""
        slots, columns, pages = updates
        self._table[slots, columns] = pages
        if (columns < self._compared[slots]).any():
            self._forget()

    def find(self, batch_slots: np.ndarray, seq_lens: np.ndarray) -> np.ndarray | None:
        """The sharing table of some decodes, or None if they share nothing."""
        if len(batch_slots) < 2:
            return None
        continues = batch_slots[1:] == batch_slots[:-1]
        if not continues.any():
            return self._groups(batch_slots, seq_lens)[1]
        firsts = np.flatnonzero(np.append(True, ~continues))
        groups, _ = self._groups(batch_slots[firsts], seq_lens[firsts])
        return sharing_table(np.diff(firsts, append=len(batch_slots)), groups)

    def _groups(self, slots: np.ndarray, lengths: np.ndarray) -> tuple[list[Group], np.ndarray | None]:
        full_pages, key = (lengths - 1) // PAGE_SIZE, slots.tobytes()
        if (full_pages < self._compared[slots] - 1).any():  # a sequence has been rolled back
            self._forget()
        if key not in self._remembered:
            if len(self._remembered) == _REMEMBERED_BATCHES:
                del self._remembered[next(iter(self._remembered))]
            self._compared[slots] = full_pages + 1
            groups = []
            if self._may_share(slots[full_pages * PAGE_SIZE >= MIN_PREFIX]):
                rows = zip(slots.tolist(), full_pages.tolist(), strict=True)
                groups = choose_groups([self._table[slot, :count] for slot, count in rows], PAGE_SIZE)
            self._remembered[key] = groups, sharing_table(np.ones_like(slots), groups) if groups else None
        return self._remembered[key]

    def _may_share(self, slots: np.ndarray) -> bool:
        """Whether two of them have the same page at the end of the shortest prefix that is worth sharing."""
        return len(slots) > 1 and len(set(self._table[slots, MIN_PREFIX // PAGE_SIZE - 1].tolist())) < len(slots)

    def _forget(self) -> None:
        self._remembered.clear()
        self._compared[:] = 0
