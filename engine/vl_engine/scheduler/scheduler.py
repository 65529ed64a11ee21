"""Decides which tokens each step computes. Plain Python: no tensors, no clock, no I/O.

A sequence's computed tokens catch up with its known tokens under a budget. Chunked prefill, prefix hits, preemption
and resumption all follow from that. A sequence that has caught up is decoding: its next token is still on the device,
so it gets one token a step without the host having seen the last.

A draft is a guess at a decoding sequence's next tokens. Each of its tokens runs as one more decode of that sequence,
at the next position.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vl_engine.protocol.prefix import PAGE_SIZE, pages_for
from vl_engine.protocol.request import Span
from vl_engine.scheduler.budget import TokenBudget
from vl_engine.scheduler.cache import CacheManager
from vl_engine.scheduler.embeddings import EmbeddingCache, EmbeddingEntry, needs_of
from vl_engine.scheduler.policy import Policy
from vl_engine.scheduler.sequence import Sequence, Status


class PrefillChunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    scored: range = range(0)  # see `Sequence.to_score`
    media: tuple[tuple[Span, EmbeddingEntry], ...] = ()  # those that it reaches into


@dataclass(frozen=True)
class ScheduledBatch:
    decodes: list[Sequence]  # each computes its last token and its draft, which end at `computed`
    chunks: list[PrefillChunk]
    sampled: list[Sequence]  # the decodes, then the chunks that reach their sequence's end
    drafts: dict[int, list[int]]  # by index in `decodes`
    table_updates: dict[tuple[int, int], int]  # (batch slot, column) -> page, since the step before

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)

    @property
    def decode_tokens(self) -> int:
        return len(self.decodes) + sum(map(len, self.drafts.values()))

    @property
    def chunk_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)


class Scheduler:
    """Call `admit`, `to_encode` and `schedule` in turn. Tokens may be appended as late as after the next `schedule`."""

    def __init__(
        self, cache: CacheManager, embeddings: EmbeddingCache, max_seqs: int, step_tokens: int, max_logits: int = 0
    ) -> None:
        """A step with drafts has at most `max_logits` rows of logits."""
        assert max_seqs <= step_tokens, "every running sequence must be able to advance"
        self.cache, self.embeddings = cache, embeddings
        self.policy = Policy(max_seqs, cache.pool.size * PAGE_SIZE)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in the order of service, like `waiting`
        self.paused: set[Sequence] = set()  # see `pause`
        self.preemptions = 0
        self._max_seqs, self._max_logits, self._budget = max_seqs, max_logits, TokenBudget(step_tokens)
        self._free_slots = list(reversed(range(max_seqs)))

    def add(self, sequence: Sequence) -> None:
        assert pages_for(sequence.max_len) <= self.cache.pool.size, "a sequence must fit the cache alone"
        sequence.status = Status.WAITING
        self.waiting.append(sequence)
        self.policy.add(sequence)

    def remove(self, sequence: Sequence, trusted: bool = True) -> None:
        """Ends a sequence. What an untrusted one computed does not stay in the caches."""
        self.policy.remove(sequence, others_wait=bool(self.waiting))
        self.paused.discard(sequence)
        if sequence.status is Status.WAITING:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._release(sequence, trusted)
        sequence.status = Status.FINISHED
        for span in () if trusted else sequence.spans:
            self.embeddings.discard(span.media.key)
        if not self.running and not self.waiting:
            self._budget.reset()

    def admit(self, now: float = 0.0) -> None:
        """Starts waiting sequences strictly in order, so that a large one is never overtaken by its equals.

        `now` is on the clock of the sequences' arrivals.
        """
        most = min(self._max_seqs, self._budget.tokens)
        self.policy.start_step(now)
        if self.policy.is_first_come:
            while self.waiting and len(self.running) < most and self._allocate(self.waiting[0]):
                self.running.append(self.waiting.popleft())
        else:
            self.policy.age(self.running, self.waiting)
            self._reorder()
            self._admit_by_priority(most)
            self.policy.defer(self.running)

    def to_encode(self) -> list[EmbeddingEntry]:
        """The decoded media that the coming steps will need, in order.

        It looks only a step's budget ahead: encoding more would delay the first token of those at the front.
        """
        wanted: dict[EmbeddingEntry, None] = {}
        ahead, budget, decoding = 0, self._budget.tokens, Status.DECODING
        for sequence in self.running:
            if sequence.status is decoding or sequence in self.policy.deferred:
                continue
            reach = sequence.uncomputed
            for span, entry in sequence.held:
                if entry.ready:
                    continue
                if not entry.pieces or ahead + sequence.tokens_before(span) >= budget:
                    reach = sequence.tokens_before(span)
                    break
                wanted[entry] = None
            ahead += reach
            if ahead >= budget:
                break
        return list(wanted)

    def schedule(self, drafts: Mapping[Sequence, list[int]] | None = None, lookahead: int = 0) -> ScheduledBatch:
        """Decoding sequences get a token each, and the others share the rest of the budget, in order.

        Drafts get what is then left. Their tokens count as computed until `reject_drafts` takes them back.
        Each sampled sequence gets room for `lookahead` more tokens, if pages are free.
        """
        self.cache.start_step()
        decodes, prefilling = self._schedule_decodes()
        budget = self._budget.tokens - len(decodes)
        chunks, sampled = [], decodes.copy()
        for sequence in prefilling:
            if sequence in self.policy.deferred or sequence in self.paused:
                continue
            self._advance(sequence, start := self.cache.adopt(sequence), cached=True)
            if not (count := min(sequence.ready_tokens, budget)) or not self.cache.can_start(sequence):
                continue
            media = tuple((span, entry) for span, entry in sequence.held if span.start < start + count)
            self._advance(sequence, start + count)
            self.cache.commit_chunk(sequence, start)
            if not sequence.uncomputed:
                sequence.status = Status.DECODING
                sampled.append(sequence)
            chunks.append(PrefillChunk(sequence, start, start + count, sequence.to_score(start, start + count), media))
            budget -= count
        if not decodes and not chunks:
            return ScheduledBatch([], [], [], {}, {})
        fitted = self._schedule_drafts(decodes, drafts, min(budget, self._max_logits - len(sampled))) if drafts else {}
        for sequence in sampled if lookahead else ():
            self.cache.extend(
                sequence, min(sequence.computed + lookahead, sequence.max_len, self.cache.capacity(sequence))
            )
        self._budget.count_step()
        return ScheduledBatch(decodes, chunks, sampled, fitted, self.cache.take_table_updates())

    def reject_drafts(self, sequence: Sequence, count: int) -> None:
        """Takes back so many tokens of a step's draft. The next step may have been planned already."""
        if sequence.decoding:  # otherwise it has ended or been preempted since
            self.cache.truncate(sequence, sequence.computed - count)

    def pause(self, sequence: Sequence) -> None:
        """The latest step gives the sequence no token. Its last one is computed again once it has left `paused`."""
        self.paused.add(sequence)
        needs_embedding = sequence.spans and sequence.spans[-1].end == len(sequence.tokens)
        if needs_embedding or not self.cache.can_take_back(sequence):
            self.running.remove(sequence)
            self._preempt(sequence)
        else:
            self.cache.truncate(sequence, len(sequence.tokens))
            sequence.computed, sequence.status = len(sequence.tokens) - 1, Status.PREFILLING

    def roll_back(self) -> None:
        """Undoes the latest step by preempting every sequence."""
        self.embeddings.evict_idle()
        self.cache.roll_back()
        while self.running:
            self._preempt_last()

    def shrink_steps(self, failed: ScheduledBatch) -> Sequence | None:
        """After a batch has run out of memory. Returns the sequence that must fail, if it had a single token."""
        if self._budget.tokens > 1:
            self._budget.shrink(failed.decode_tokens + failed.chunk_tokens)
            return None
        self._budget.reset()
        return failed.decodes[0] if failed.decodes else failed.chunks[0].sequence

    def holders(self, entry: EmbeddingEntry) -> list[Sequence]:
        return [sequence for sequence in self.running if any(held is entry for _, held in sequence.held)]

    def leaks(self) -> list[str]:
        """With no sequence left, every page, batch slot and embedding must have been given back."""
        problems = [*self.cache.leaks(), *self.embeddings.leaks()]
        if sorted(self._free_slots) != list(range(self._max_seqs)):
            problems.append(f"{len(self._free_slots)} of {self._max_seqs} batch slots are free")
        return problems

    def _reorder(self) -> None:
        if not self.policy.priorities:
            self.policy.rank((*self.running, *self.waiting))
            self.running[:] = [each for each in self.policy.priorities if each.status is not Status.WAITING]
            self.waiting = deque(each for each in self.policy.priorities if each.status is Status.WAITING)

    def _admit_by_priority(self, most: int) -> None:
        """Like `admit`, but a sequence that finds no room preempts the less urgent ones."""
        priorities, victims = self.policy.priorities, []
        admitted: list[Sequence] = []
        while self.waiting:
            first = self.waiting[0]
            if len(self.running) + len(admitted) < most and self._allocate(first):
                admitted.append(self.waiting.popleft())
            elif self.running and self.policy.is_preempted_by(self.running[-1], first, priorities):
                self._preempt_last()
                # Its latest token may still be on the device, so it cannot start again in this step.
                victims.append(self.waiting.popleft())
            else:
                break
        self.running += admitted
        self.waiting.extendleft(victims)
        if admitted or victims:
            self.policy.priorities = {}
            self._reorder()

    def _schedule_decodes(self) -> tuple[list[Sequence], list[Sequence]]:
        decodes, prefilling, decoding = [], [], Status.DECODING
        # Preemption shortens the list from its end, so a victim has not been scheduled in this step.
        for sequence in self.running:
            if sequence.status is not decoding:
                if len(sequence.tokens) <= len(sequence.pages) * PAGE_SIZE or self._grow(
                    sequence, len(sequence.tokens)
                ):
                    prefilling.append(sequence)
            elif (length := sequence.computed + 1) < sequence.max_len and (
                length % PAGE_SIZE != 1 or self._grow(sequence, length)
            ):
                sequence.computed = length
                decodes.append(sequence)
        return decodes, prefilling

    def _schedule_drafts(
        self, decodes: list[Sequence], drafts: Mapping[Sequence, list[int]], most: int
    ) -> dict[int, list[int]]:
        """As many tokens as fit the answers' lengths and the free pages. A guess is never worth a preemption."""
        fitted = {}
        for index, sequence in enumerate(decodes):
            end = min(sequence.max_len - 1, self.cache.capacity(sequence))
            if draft := drafts.get(sequence, [])[: max(min(most, end - sequence.computed), 0)]:
                fitted[index], most = draft, most - len(draft)
                sequence.computed += len(draft)
                self.cache.extend(sequence, sequence.computed)
        return fitted

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """Adds pages, at the cost of the last sequences in the order. Fails if the sequence is itself the last."""
        self.cache.commit(sequence)
        while self.cache.capacity(sequence) < tokens:
            if self._preempt_last() is sequence:
                return False
        self.cache.extend(sequence, tokens)
        return True

    def _preempt_last(self) -> Sequence:
        return self._preempt(self.running.pop())

    def _preempt(self, victim: Sequence) -> Sequence:
        self.policy.note_preemption(victim)
        self._release(victim)
        victim.status = Status.WAITING
        self.waiting.appendleft(victim)
        self.preemptions += 1
        return victim

    def _allocate(self, sequence: Sequence) -> bool:
        hits = self.cache.match(sequence)
        spans = [span for span in sequence.spans if span.end > len(hits) * PAGE_SIZE]
        needs = needs_of(spans, len(hits) * PAGE_SIZE)
        if not (self.cache.has_room(sequence, hits) and self.embeddings.can_hold(needs)):
            return False
        sequence.batch_slot, sequence.status = self._free_slots.pop(), Status.PREFILLING
        self.cache.allocate(sequence, hits)
        entries = {}
        for need in needs:
            entries[need.media.key], is_new = self.embeddings.entry_for(need)
            if is_new and not sequence.prefill.reported:
                sequence.prefill.encoded.append(entries[need.media.key])
        sequence.held = [(span, entries[span.media.key]) for span in spans]
        for _, entry in sequence.held:
            self.embeddings.hold(entry)
        self._advance(sequence, len(hits) * PAGE_SIZE, cached=True)
        return True

    def _release(self, sequence: Sequence, trusted: bool = True) -> None:
        self.cache.release(sequence, trusted)
        for _, entry in sequence.held:
            self.embeddings.release(entry)
        self._free_slots.append(sequence.batch_slot)
        sequence.batch_slot, sequence.held = -1, []

    def _advance(self, sequence: Sequence, computed: int, cached: bool = False) -> None:
        sequence.computed, prefill = computed, sequence.prefill
        if (gained := min(computed, sequence.prompt_len) - prefill.tokens) > 0:
            prefill.tokens += gained
            prefill.cached_tokens += gained if cached else 0
        # The ranks free an embedding only after this step, so it may be released as soon as the step is planned.
        while sequence.held and sequence.held[0][0].end <= computed:
            self.embeddings.release(sequence.held.pop(0)[1])
