"""The cache manager of a model with recurrent layers, which keeps states and their checkpoints beside the pages.

A state stands for an exact number of tokens and cannot be cut back. So a prefix hit needs a checkpoint as well as the
pages before it. The kernels save one in passing, at any token of a step, and a sequence's first chunk reads one in
place of its own slot. Unlike a page, a checkpoint cannot be read in the step that saves it.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from vl_engine.protocol.prefix import ANSWER_CHECKPOINT_TOKENS, PAGE_SIZE, fingerprint, spaced_checkpoints
from vl_engine.protocol.step import MAX_HEAD_TOKENS, ZERO_STATE, StateInputs, StepInputs
from vl_engine.scheduler.cache import CacheManager
from vl_engine.scheduler.pages import PagePool
from vl_engine.scheduler.sequence import Sequence
from vl_engine.scheduler.states import Checkpoint, StatePool, tokens_saved


@dataclass(eq=False, slots=True)
class _State:
    """A running sequence's."""

    slot: int
    source: int = ZERO_STATE  # what its next chunk starts from. It holds a checkpoint's slot until then
    last: Checkpoint | None = None  # the latest that it has started from or passed in its prefill
    branch: int = 0  # tokens: here it leaves a prefix of which only the pages are cached
    saves: dict[int, int] = field(default_factory=dict)  # slots by length, for the chunk that is being planned
    answer: Checkpoint | None = None  # near the end of its answer so far


class HybridCacheManager(CacheManager):
    def __init__(self, pool: PagePool, state_slots: int) -> None:
        super().__init__(pool)
        self.states = StatePool(state_slots, lambda digest: pool.find(digest) is not None)
        self._running: dict[Sequence, _State] = {}
        self._by_batch_slot: dict[int, Sequence] = {}
        # By batch slot, of which there are fewer than states. A constraint's mask may be late and take a token back.
        self._slots, self._constrained = np.zeros(state_slots, np.int64), np.zeros(state_slots, bool)
        self._chunks: list[tuple[Sequence, int]] = []  # of the latest step, each with its source
        self._new: list[Checkpoint] = []  # that those save
        self._step_holds: list[int] = []  # slots that the step being planned reads or saves to
        # Slots by length. A decode saves to one, but only its sampled token shows that it was no wrong draft.
        self._unconfirmed: dict[Sequence, dict[int, int]] = {}

    @property
    def advertised(self) -> frozenset[int]:
        return frozenset(fingerprint(each) for each in self.states.checkpoints if self.pool.find(each) is not None)

    def match(self, sequence: Sequence) -> list[int]:
        pages = super().match(sequence)
        while pages and sequence.page_hashes[len(pages) - 1] not in self.states.checkpoints:
            pages.pop()
        return pages

    def has_room(self, sequence: Sequence, hits: list[int]) -> bool:
        source = self._checkpoint(sequence, len(hits) * PAGE_SIZE)
        slots = 2 if source and not self.states.is_held(source.slot) else 1
        return slots <= self.states.available and super().has_room(sequence, hits)

    def allocate(self, sequence: Sequence, hits: list[int]) -> None:
        super().allocate(sequence, hits)
        self.states.clock += 1
        state = self._running[sequence] = _State(slot=-1)
        if source := self._checkpoint(sequence, len(hits) * PAGE_SIZE):
            self._start_from(sequence, source)  # first, or its own slot might evict it
        slot = self.states.allocate()
        assert slot is not None
        state.slot = self._slots[sequence.batch_slot] = slot
        self._constrained[sequence.batch_slot] = sequence.matcher is not None
        self._by_batch_slot[sequence.batch_slot] = sequence

    def adopt(self, sequence: Sequence) -> int:
        first = sequence.computed // PAGE_SIZE
        pages = self._later_pages(sequence)
        if pages:
            self._running[sequence].branch = (first + len(pages)) * PAGE_SIZE
        while pages:
            if source := self._checkpoint(sequence, (first + len(pages)) * PAGE_SIZE):
                self._start_from(sequence, source)
                break
            pages.pop()
        return self._swap_pages(sequence, pages)

    def can_start(self, sequence: Sequence) -> bool:
        source = self._running[sequence].source
        return all(source != checkpoint.slot for checkpoint in self._new)

    def commit_chunk(self, sequence: Sequence, start: int) -> None:
        self.commit(sequence)
        state = self._running[sequence]
        self._chunks.append((sequence, state.source))
        if state.source not in (ZERO_STATE, state.slot):
            self._step_holds.append(state.source)
        state.source = state.slot
        for length in self._checkpoint_lengths(sequence, start):
            if checkpoint := self._checkpoint(sequence, length):
                self.states.touch(checkpoint)
            elif (slot := self.states.allocate(tokens_saved(length, state.last))) is not None:
                checkpoint = self._publish(sequence, length, slot)
                self._new.append(checkpoint)
                self._step_holds.append(slot)
                state.saves[length] = slot
            state.last = checkpoint or state.last

    def commit(self, sequence: Sequence) -> None:
        """Pages that were computed again for want of a state take the place of their idle copies."""
        for column in range(self._committed[sequence], min(sequence.computed, len(sequence.tokens)) // PAGE_SIZE):
            if (copy := self.pool.find(sequence.page_hash(column))) is not None and not self.pool.holders(copy):
                self.pool.unpublish([copy])
        super().commit(sequence)

    def can_take_back(self, sequence: Sequence) -> bool:
        return all(sequence is not each for each, _ in self._chunks)

    def release(self, sequence: Sequence, trusted: bool = True) -> None:
        self._confirm(sequence)
        state = self._running.pop(sequence)
        for slot in {state.slot, state.source, *self._unconfirmed.pop(sequence, {}).values()} - {ZERO_STATE}:
            self.states.release(slot)
        if not trusted and (latest := state.answer or state.last):
            for checkpoint in list(latest.chain()):
                self.states.discard(checkpoint)
        del self._by_batch_slot[sequence.batch_slot]
        super().release(sequence, trusted)

    def start_step(self) -> None:
        for sequence in list(self._unconfirmed):
            self._confirm(sequence)
        super().start_step()
        self._chunks, self._new = [], []

    def with_states(self, inputs: StepInputs) -> StepInputs:
        decodes, batch_slots = inputs.num_decodes, inputs.batch_slots
        targets, saves = self._slots[batch_slots], np.full(len(inputs.kv_slots), -1)
        sources = np.append(targets[:decodes], np.array([source for _, source in self._chunks], np.int64))
        tentative = self._constrained[batch_slots[:decodes]]
        tentative[:-1] |= np.diff(batch_slots[:decodes]) == 0  # a draft follows
        for index, (sequence, _) in enumerate(self._chunks, decodes):
            state = self._running[sequence]
            for length, slot in state.saves.items():
                saves[inputs.query_starts[index + 1] - 1 - (inputs.seq_lens[index] - length)] = slot
            state.saves = {}
        if self.pool.retains:
            self._save_answers(inputs, saves)
        while self._step_holds:
            self.states.release(self._step_holds.pop())
        return replace(inputs, states=StateInputs(sources, targets, saves, tentative))

    def roll_back(self) -> None:
        super().roll_back()
        for checkpoint in self._new:
            self.states.discard(checkpoint)

    def leaks(self) -> list[str]:
        return super().leaks() + self.states.leaks()

    def _checkpoint(self, sequence: Sequence, tokens: int) -> Checkpoint | None:
        return self.states.checkpoints.get(sequence.page_hash(tokens // PAGE_SIZE - 1)) if tokens else None

    def _publish(self, sequence: Sequence, tokens: int, slot: int) -> Checkpoint:
        digest = sequence.page_hash(tokens // PAGE_SIZE - 1)
        parent = self._running[sequence].last
        answer_tokens = tokens_saved(tokens, parent) if tokens > sequence.prompt_len else 0
        self.states.publish(checkpoint := Checkpoint(slot, digest, tokens, parent, answer_tokens))
        return checkpoint

    def _start_from(self, sequence: Sequence, source: Checkpoint) -> None:
        state = self._running[sequence]
        self.states.hold(source.slot)
        if state.source not in (ZERO_STATE, state.slot):
            self.states.release(state.source)
        state.source, state.last = source.slot, source
        source.hits += 1
        for earlier in source.chain():
            if earlier is source or earlier.tokens in sequence.branch_lengths:
                self.states.touch(earlier)
            elif earlier.hits < 2:
                earlier.superseded = True

    def _checkpoint_lengths(self, sequence: Sequence, start: int) -> list[int]:
        """Within the chunk. With no prefix cache, only a request's other choices can use one."""
        state, lengths = self._running[sequence], {(len(sequence.tokens) - 1) // PAGE_SIZE * PAGE_SIZE}
        if self.pool.retains:
            lengths |= {state.branch, *sequence.checkpoint_lengths}
        elif sequence.params.n == 1:
            return []
        within = (length for length in lengths if start < length <= sequence.computed)
        return spaced_checkpoints(within, after=state.last.tokens if state.last else 0)

    def _save_answers(self, inputs: StepInputs, saves: np.ndarray) -> None:
        """Where the device may shorten a decode, every row that could turn out to be the one to save names the slot."""
        lengths = inputs.seq_lens[: inputs.num_decodes]
        beyond = lengths % ANSWER_CHECKPOINT_TOKENS
        for row in np.flatnonzero(beyond <= (inputs.head.lagging * MAX_HEAD_TOKENS if inputs.head else 0)).tolist():
            sequence, length = self._by_batch_slot[inputs.batch_slots[row]], int(lengths[row] - beyond[row])
            if not beyond[row] and length not in self._unconfirmed.get(sequence, ()):
                slot = self.states.allocate(tokens_saved(length, self._running[sequence].last))
                if slot is not None:
                    self._unconfirmed.setdefault(sequence, {})[length] = slot
            saves[row] = self._unconfirmed.get(sequence, {}).get(length, -1)

    def _confirm(self, sequence: Sequence) -> None:
        """An answer keeps only its latest checkpoint, and any from which another request has started."""
        state, slots = self._running[sequence], self._unconfirmed.get(sequence, {})
        for length in sorted(length for length in slots if length < len(sequence.tokens)):
            slot = slots.pop(length)
            if state.answer and state.answer.hits:
                state.last = state.answer
            elif state.answer:
                self.states.discard(state.answer)
            self.commit(sequence)
            state.answer = None if self._checkpoint(sequence, length) else self._publish(sequence, length, slot)
            self.states.release(slot)
        if not slots:
            self._unconfirmed.pop(sequence, None)


def cache_manager(pool: PagePool, state_slots: int) -> CacheManager:
    return HybridCacheManager(pool, state_slots) if state_slots else CacheManager(pool)
