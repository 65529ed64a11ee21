"""The slots of recurrent state: who holds each one, and which prefix it is a checkpoint of."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Checkpoint:
    """The state after exactly `tokens` tokens, which end a page."""

    slot: int
    digest: bytes  # of that page
    tokens: int
    parent: "Checkpoint | None"  # an earlier one of the same prefix
    answer_tokens: int = 0  # if it lies in an answer: those since its parent
    used_at: int = 0
    hits: int = 0
    superseded: bool = False  # its conversation has moved on, and no longer branches here
    discarded: bool = False

    def chain(self) -> Iterator["Checkpoint"]:
        """This checkpoint and the earlier ones, latest first, without those that have been discarded."""
        checkpoint: Checkpoint | None = self
        while checkpoint:
            while checkpoint.parent and checkpoint.parent.discarded:
                checkpoint.parent = checkpoint.parent.parent
            if not checkpoint.discarded:
                yield checkpoint
            checkpoint = checkpoint.parent


def tokens_saved(tokens: int, parent: Checkpoint | None) -> int:
    """By a checkpoint after so many tokens, beyond what the one before it saves."""
    return tokens - next((earlier.tokens for earlier in parent.chain()), 0) if parent else tokens


class StatePool:
    """Each slot is held, or is an idle checkpoint, or is blank. `has_pages` says if a checkpoint's KV is cached."""

    def __init__(self, size: int, has_pages: Callable[[bytes], bool]) -> None:
        self.size, self._has_pages = size, has_pages
        self.checkpoints: dict[bytes, Checkpoint] = {}  # by digest
        self.clock = 0  # counts admissions
        self._holders = [0] * size
        self._by_slot: dict[int, Checkpoint] = {}
        self._blank = list(reversed(range(size)))  # a stack, so that little of a CPU's memory is ever touched
        self.available = size  # slots that nobody holds

    def is_held(self, slot: int) -> bool:
        return bool(self._holders[slot])

    def allocate(self, saves_tokens: float = math.inf) -> int | None:
        """A held slot. None if that would evict a checkpoint which is worth more than a new one that saves so much."""
        if not self._blank:
            victim = min(
                (each for each in self._by_slot.values() if not self._holders[each.slot]), key=self._worth, default=None
            )
            if victim is None or self._worth(victim) > saves_tokens:
                return None
            self.discard(victim)
        self.hold(slot := self._blank.pop())
        return slot

    def hold(self, slot: int) -> None:
        self.available -= not self._holders[slot]
        self._holders[slot] += 1

    def release(self, slot: int) -> None:
        self._holders[slot] -= 1
        if not self._holders[slot]:
            self.available += 1
            if slot not in self._by_slot:
                self._blank.append(slot)

    def publish(self, checkpoint: Checkpoint) -> None:
        """Its slot must be held."""
        self.checkpoints[checkpoint.digest] = self._by_slot[checkpoint.slot] = checkpoint
        self.touch(checkpoint)

    def touch(self, checkpoint: Checkpoint) -> None:
        checkpoint.used_at, checkpoint.superseded = self.clock, False

    def discard(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.discarded:
            checkpoint.discarded = True
            del self.checkpoints[checkpoint.digest], self._by_slot[checkpoint.slot]
            if not self._holders[checkpoint.slot]:
                self._blank.append(checkpoint.slot)

    def leaks(self) -> list[str]:
        """What is amiss, given that no sequence is left."""
        if any(self._holders) or sorted([*self._blank, *self._by_slot]) != list(range(self.size)):
            blank, kept, held = len(self._blank), len(self._by_slot), sum(map(bool, self._holders))
            return [f"of {self.size} state slots, {blank} are blank, {kept} are checkpoints and {held} are held"]
        return []

    def _worth(self, checkpoint: Checkpoint) -> float:
        """The tokens that it saves, for each hit so far and one more, fading with the requests since its last use."""
        if not self._has_pages(checkpoint.digest):
            return -1.0
        if checkpoint.superseded:
            return 0.0
        fading = (1 + (self.clock - checkpoint.used_at) / self.size) ** 2
        if checkpoint.answer_tokens and not checkpoint.hits:  # it may never be sent back, so it stands in for no prompt
            return checkpoint.answer_tokens / fading
        return tokens_saved(checkpoint.tokens, checkpoint.parent) * (1 + checkpoint.hits) / fading
