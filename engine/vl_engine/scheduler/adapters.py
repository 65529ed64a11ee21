"""Decides which adapters are in the device's slots, and holds a sequence back until its own is."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count, islice

from vl_engine.protocol.adapter import Adapter
from vl_engine.scheduler.sequence import Sequence


@dataclass(eq=False)
class AdapterSlot:
    index: int
    digest: bytes = b""
    holders: int = 0  # sequences, running or preempted
    since: int = 0  # when it was filled or, if it is idle, when it fell idle


class AdapterQueue:
    """Adapters get slots in the order in which they began to wait.

    One that finds no idle slot claims the one that was filled longest ago. That slot then takes no new sequence, so it
    drains, and busy adapters cannot starve a waiting one. The other slots and the base model go on meanwhile: an
    adapter whose own slot has been claimed claims no other, and waits until it has lost that slot or finds an idle one.
    """

    def __init__(self, slots: int, host_capacity: int) -> None:
        self.slots = [AdapterSlot(index) for index in range(slots)]
        self.waiting: dict[bytes, list[Sequence]] = {}  # by digest
        self.slot_of: dict[Sequence, int] = {}  # held from before it is first scheduled until it ends
        self.on_host: OrderedDict[bytes, bool] = OrderedDict()  # whether it has been read; least recently used first
        self._host_capacity, self._clock = host_capacity, count(1)

    def add(self, sequence: Sequence) -> None:
        assert sequence.adapter
        self.waiting.setdefault(sequence.adapter.digest, []).append(sequence)

    def remove(self, sequence: Sequence) -> bool:
        """Returns whether it was still waiting here."""
        assert sequence.adapter
        if sequence in self.slot_of:
            slot = self.slots[self.slot_of.pop(sequence)]
            slot.holders -= 1
            if not slot.holders:
                slot.since = next(self._clock)
            return False
        self.waiting[sequence.adapter.digest].remove(sequence)
        if not self.waiting[sequence.adapter.digest]:
            del self.waiting[sequence.adapter.digest]
        return True

    def assign(self) -> list[tuple[bytes, AdapterSlot]]:
        """The waiting adapters that can start now. A slot that holds another adapter must be filled first."""
        unclaimed = sorted(self.slots, key=lambda slot: (slot.holders > 0, slot.digest in self.waiting, slot.since))
        unclaimed.sort(key=lambda slot: slot.since if slot.holders else 0)  # so that a claim stays on one slot
        assigned, in_use = [], {slot.digest for slot in self.slots if slot.holders}
        for digest in self.waiting:
            if not unclaimed:
                break
            slot = next((slot for slot in unclaimed if slot.digest == digest), None)
            if slot or (self.on_host.get(digest) and not (digest in in_use and unclaimed[0].holders)):
                unclaimed.remove(slot := slot or unclaimed[0])
                if slot.digest == digest or not slot.holders:
                    assigned.append((digest, slot))
        return assigned

    def start(self, digest: bytes, slot: AdapterSlot) -> list[Sequence]:
        """The slot holds the adapter now. Returns the sequences that waited for it."""
        sequences = self.waiting.pop(digest)
        if not slot.holders:
            slot.digest, slot.since = digest, next(self._clock)
        slot.holders += len(sequences)
        self.slot_of |= dict.fromkeys(sequences, slot.index)
        if digest in self.on_host:
            self.on_host.move_to_end(digest)
        return sequences

    def to_stage(self) -> tuple[list[bytes], list[Adapter]]:
        """What to drop from host memory and what to read into it, so that it holds the first adapters in the queue."""
        front = dict(islice(self.waiting.items(), self._host_capacity))
        wanted = [
            first.adapter for digest, (first, *_) in front.items() if first.adapter and digest not in self.on_host
        ]
        excess = max(len(self.on_host) + len(wanted) - self._host_capacity, 0)
        dropped = [digest for digest in self.on_host if digest not in front][:excess]
        for digest in dropped:
            del self.on_host[digest]
        self.on_host.update((adapter.digest, False) for adapter in wanted)
        return dropped, wanted

    def leaks(self) -> list[str]:
        """What is amiss, given that no sequence is left."""
        return ["an adapter's slot is still held"] if self.waiting or any(slot.holders for slot in self.slots) else []
