"""Decides what each step computes. Plain Python: no tensors, no clock, no I/O.

A sequence's computed tokens catch up with its known tokens under a budget. Chunked prefill, prefix hits, preemption
and resumption all follow from that. A sequence that has caught up is `decoding`: its next token is still on the device,
so it gets one token a step without the host having seen the last.

A page is published as soon as the step that fills it is planned. That is safe because steps run in order, and within
a step each layer writes all its keys and values before it attends. So sequences that arrive together with one prompt
share one prefill.

A draft is a guess at a decoding sequence's next tokens. Each of its tokens runs as one more decode of that sequence,
at the next position, which is safe for the same reason.
"""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vl_engine.errors import EngineDeadError
from vl_engine.protocol.prefix import PAGE_SIZE, is_advertised, pages_for
from vl_engine.protocol.request import AGEING_S, SchedulingClass
from vl_engine.scheduler.budget import TokenBudget
from vl_engine.scheduler.embeddings import EmbeddingCache, EmbeddingEntry
from vl_engine.scheduler.pages import PagePool
from vl_engine.scheduler.policy import Standing, gives_way, standings
from vl_engine.scheduler.sequence import Sequence

_AGEING_PERIOD_S = 1.0
_DEFERRAL = 0.25  # of the last full step's time


class PrefillChunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    scored: range = range(0)  # see `Sequence.to_score`


@dataclass(frozen=True)
class ScheduledStep:
    decodes: list[Sequence]  # each computes its last token and its draft, which end at `computed`
    chunks: list[PrefillChunk]
    sampled: list[Sequence]  # the decodes, then the chunks that reach their sequence's end
    drafts: dict[int, list[int]]  # by index in `decodes`
    table_updates: dict[tuple[int, int], int]  # (batch slot, column) -> page, since the step before

    @property
    def decode_tokens(self) -> int:
        return len(self.decodes) + sum(map(len, self.drafts.values()))

    @property
    def chunk_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)


class Scheduler:
    """Call `admit`, `to_encode` and `schedule` in turn. Tokens may be appended as late as after the next `schedule`."""

    def __init__(
        self, pool: PagePool, embeddings: EmbeddingCache, max_seqs: int, step_tokens: int, max_logits: int = 0
    ) -> None:
        """A step with drafts has at most `max_logits` rows of logits."""
        assert max_seqs <= step_tokens, "every running sequence must be able to advance"
        self.pool, self.embeddings = pool, embeddings
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in the order of service, like `waiting`
        self.deferred: set[Sequence] = set()  # running, but left out of this step so that it is short
        self.preemptions = 0
        self._max_seqs, self._budget = max_seqs, TokenBudget(step_tokens)
        self._max_logits = max_logits
        self._free_slots = list(reversed(range(max_seqs)))
        self._table_updates: dict[tuple[int, int], int] = {}
        self._newly_published: list[int] = []  # pages, since the last `schedule` began
        self._classes: Counter[SchedulingClass] = Counter()  # the sequences of each
        self._standings: dict[Sequence, Standing] = {}  # empty when it is out of date, or there is one class
        self._now = self._aged_at = self._defer_until = 0.0

    def add(self, sequence: Sequence) -> None:
        assert pages_for(sequence.max_len) <= self.pool.size, "a sequence must fit the cache alone"
        self.waiting.append(sequence)
        self._classes[sequence.scheduling] += 1
        self._standings = {}

    def remove(self, sequence: Sequence, trusted: bool = True) -> None:
        """Ends a sequence. What an untrusted one computed does not stay in the caches."""
        sequence.done = True
        self._classes[sequence.scheduling] -= 1
        if not self._classes[sequence.scheduling]:
            del self._classes[sequence.scheduling]
        if self.waiting or len(self._classes) < 2:
            self._standings = {}
        if sequence.batch_slot < 0:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._release(sequence, trusted)
        for span in () if trusted else sequence.spans:
            self.embeddings.discard(span.media.key)
        if not self.running and not self.waiting:
            self._budget.reset()

    def admit(self, now: float = 0.0) -> None:
        """Starts waiting sequences strictly in order, so that a large one is never overtaken by its equals.

        `now` is on the clock of the sequences' arrivals.
        """
        most, last_step_s, self._now = min(self._max_seqs, self._budget.tokens), now - self._now, now
        if len(self._classes) > 1:
            self._age()
            self._reorder()
            self._admit_by_standing(most)
            self._defer(last_step_s)
            return
        self.deferred.clear()
        while self.waiting and len(self.running) < most and self._allocate(self.waiting[0]):
            self.running.append(self.waiting.popleft())

    def to_encode(self) -> list[EmbeddingEntry]:
        """The decoded media that the coming steps will need, in order.

        It looks only a step's budget ahead: encoding more would delay the first token of those at the front.
        """
        wanted: dict[EmbeddingEntry, None] = {}
        ahead, budget = 0, self._budget.tokens
        for sequence in self.running:
            if sequence.decoding or sequence in self.deferred:
                continue
            reach = sequence.uncomputed
            for span, entry in sequence.held:
                if entry.ready:
                    continue
                if entry.pixels is None or ahead + sequence.tokens_before(span) >= budget:
                    reach = sequence.tokens_before(span)
                    break
                wanted[entry] = None
            ahead += reach
            if ahead >= budget:
                break
        return list(wanted)

    def schedule(self, drafts: Mapping[Sequence, list[int]] | None = None) -> ScheduledStep | None:
        """Decoding sequences get a token each, and the others share the rest of the budget, in order.

        Drafts get what is then left. Give them only when every token has been appended, and follow a step that has
        any with `accept_drafts` before the next `admit`.
        """
        self._newly_published = []
        decodes, prefilling = self._schedule_decodes()
        budget = self._budget.tokens - len(decodes)
        chunks, sampled = [], decodes.copy()
        for sequence in prefilling:
            if sequence in self.deferred:
                continue
            self._adopt_pages(sequence)
            if not (count := min(sequence.ready_tokens, budget)):
                continue
            start = sequence.computed
            self._advance(sequence, start + count)
            self._publish(sequence)
            if not sequence.uncomputed:
                sequence.decoding = True
                sampled.append(sequence)
            chunks.append(PrefillChunk(sequence, start, sequence.computed, sequence.to_score(start, start + count)))
            budget -= count
        if not decodes and not chunks:
            return None
        fitted = self._schedule_drafts(decodes, drafts, min(budget, self._max_logits - len(sampled))) if drafts else {}
        self._budget.count_step()
        updates, self._table_updates = self._table_updates, {}
        return ScheduledStep(decodes, chunks, sampled, fitted, updates)

    def accept_drafts(self, sequence: Sequence, count: int) -> None:
        """Keeps the first `count` drafts that a step has checked. Call it before appending that step's tokens."""
        if sequence.batch_slot >= 0:  # otherwise it has ended since
            sequence.computed = len(sequence.tokens) + count
            needed = pages_for(sequence.computed)
            self.pool.release(sequence.pages[needed:])
            del sequence.pages[needed:]

    def await_mask(self, sequence: Sequence) -> None:
        """The latest step gives the sequence no token. Its last one is computed again once `awaits_mask` is cleared."""
        sequence.awaits_mask = True
        if sequence.spans and sequence.spans[-1].end == len(sequence.tokens):  # that token needs its embedding again
            self.running.remove(sequence)
            self._preempt(sequence)
        else:
            self.accept_drafts(sequence, 0)
            sequence.computed, sequence.decoding = len(sequence.tokens) - 1, False

    def roll_back(self, step: ScheduledStep) -> Sequence | None:
        """Undoes the latest step, which ran out of memory, by preempting every sequence. The next steps are smaller.

        Returns the sequence that must fail, if the budget was a single token already.
        """
        self.embeddings.evict_idle()
        self.pool.unpublish(self._newly_published)  # the step may not have filled them
        while self.running:
            self.running[-1].computed = 0
            self._preempt_last()
        if self._budget.tokens > 1:
            self._budget.shrink(step.decode_tokens + step.chunk_tokens)
            return None
        self._budget.reset()
        return step.decodes[0] if step.decodes else step.chunks[0].sequence

    def check_idle(self) -> None:
        """With no sequence left, every page, batch slot and embedding must have been given back."""
        problems = [*self.pool.leaks(), *self.embeddings.leaks()]
        if sorted(self._free_slots) != list(range(self._max_seqs)):
            problems.append(f"{len(self._free_slots)} of {self._max_seqs} batch slots are free")
        if problems:
            raise EngineDeadError(f"The engine is idle, but {', and '.join(problems)}.")

    @property
    def _batch_size(self) -> int:
        return self._max_seqs - len(self._free_slots)

    def _reorder(self) -> None:
        if not self._standings:
            sequences = (*self.running, *self.waiting)
            self._standings = standings(sequences, self._max_seqs, self.pool.size * PAGE_SIZE)
            self.running[:] = [sequence for sequence in self._standings if sequence.batch_slot >= 0]
            self.waiting = deque(sequence for sequence in self._standings if sequence.batch_slot < 0)

    def _age(self) -> None:
        """Moves the sequence that has waited longest to the front, once it is due and the one before it has begun."""
        if self._now - self._aged_at < _AGEING_PERIOD_S:
            return
        self._aged_at = self._now
        stalled = [sequence for sequence in self.running if sequence.uncomputed > 1] + list(self.waiting)
        since = {sequence: max(sequence.arrival, sequence.preempted_at) for sequence in stalled}
        if since and not any(sequence.aged for sequence in stalled):
            longest = min(since, key=since.__getitem__)
            if self._now - since[longest] >= AGEING_S:
                longest.aged, self._standings = True, {}

    def _admit_by_standing(self, most: int) -> None:
        """Like `admit`, but a sequence that finds no room preempts those that must give way to it."""
        known, victims = self._standings, []
        admitted: list[Sequence] = []
        while self.waiting:
            first = self.waiting[0]
            if self._batch_size < most and self._allocate(first):
                admitted.append(self.waiting.popleft())
            elif self.running and gives_way(self.running[-1], first, known):
                self._preempt_last()
                # Its latest token may still be on the device, so it cannot start again in this step.
                victims.append(self.waiting.popleft())
            else:
                break
        self.running += admitted
        self.waiting.extendleft(victims)
        if admitted or victims:
            self._standings = {}
            self._reorder()

    def _defer(self, last_step_s: float) -> None:
        """Leaves out the prompts that give way to the first one, while that one is decoded and then prefilled.

        A full step follows after a fraction of the last one's time, or urgent prompts would leave the device idle.
        """
        if not self.deferred:
            self._defer_until = self._now + _DEFERRAL * last_step_s
        elif self._now >= self._defer_until:
            self.deferred = set()
            return
        prompts = [sequence for sequence in self.running if not sequence.decoding and not sequence.reported]
        self.deferred = {later for later in prompts[1:] if gives_way(later, prompts[0], self._standings)}

    def _schedule_decodes(self) -> tuple[list[Sequence], list[Sequence]]:
        decodes, prefilling = [], []
        # Preemption shortens the list from its end, so a victim has not been scheduled in this step.
        for sequence in self.running:
            if not sequence.decoding:
                if len(sequence.tokens) <= len(sequence.pages) * PAGE_SIZE or self._grow(sequence):
                    prefilling.append(sequence)
            elif sequence.computed + 1 < sequence.max_len and (sequence.computed % PAGE_SIZE or self._grow(sequence)):
                sequence.computed += 1
                decodes.append(sequence)
        return decodes, prefilling

    def _schedule_drafts(
        self, decodes: list[Sequence], drafts: Mapping[Sequence, list[int]], most: int
    ) -> dict[int, list[int]]:
        """As many tokens as fit the answers' lengths and the free pages. A guess is never worth a preemption."""
        fitted = {}
        for index, sequence in enumerate(decodes):
            end = min(sequence.max_len - 1, (len(sequence.pages) + self.pool.available) * PAGE_SIZE)
            if draft := drafts.get(sequence, [])[: max(min(most, end - sequence.computed), 0)]:
                assert sequence.computed == len(sequence.tokens), "a draft follows a token that the host knows"
                fitted[index], most = draft, most - len(draft)
                sequence.computed += len(draft)
                while len(sequence.pages) < pages_for(sequence.computed):
                    self._append_page(sequence, self.pool.allocate())
        return fitted

    def _grow(self, sequence: Sequence) -> bool:
        """Adds a page, at the cost of the last sequences in the order. Fails if the sequence is itself the last."""
        self._publish(sequence)
        while not self.pool.available:
            if self._preempt_last() is sequence:
                return False
        self._append_page(sequence, self.pool.allocate())
        return True

    def _preempt_last(self) -> Sequence:
        return self._preempt(self.running.pop())

    def _preempt(self, victim: Sequence) -> Sequence:
        if victim.uncomputed <= 1:  # one that is cut off in its prefill has not had its turn, and goes on ageing
            victim.preempted_at = self._now
        self._standings = {}
        self._release(victim)
        self.waiting.appendleft(victim)
        self.preemptions += 1
        return victim

    def _allocate(self, sequence: Sequence) -> bool:
        """Reserves all that the known tokens need, so that a prefill never waits for memory halfway."""
        reusable = sequence.reusable_pages
        if reusable:
            sequence.page_hash(reusable - 1)
        hits = self.pool.match(sequence.page_hashes[:reusable])
        fresh = pages_for(len(sequence.tokens)) - len(hits)
        revived = sum(not self.pool.holders(page) for page in hits)
        spans = [span for span in sequence.spans if span.end > len(hits) * PAGE_SIZE]
        media = [span.media for span in spans]
        # A spare page for each running sequence keeps the newcomer from being preempted at once.
        if fresh + revived + self._batch_size > self.pool.available or not self.embeddings.can_hold(media):
            return False
        sequence.batch_slot = self._free_slots.pop()
        for page in hits:
            self.pool.share(page)
        for page in hits + [self.pool.allocate() for _ in range(fresh)]:
            self._append_page(sequence, page)
        for span, (entry, is_new) in zip(spans, self.embeddings.hold(media), strict=True):
            sequence.held.append((span, entry))
            if is_new and not sequence.reported:
                sequence.encoded.append(entry)
        sequence.published = len(hits)
        self._advance(sequence, len(hits) * PAGE_SIZE, cached=True)
        return True

    def _release(self, sequence: Sequence, trusted: bool = True) -> None:
        self._publish(sequence)
        self.pool.release(sequence.pages, keep=trusted)
        for _, entry in sequence.held:
            self.embeddings.release(entry)
        self._free_slots.append(sequence.batch_slot)
        sequence.batch_slot, sequence.pages, sequence.held = -1, [], []
        sequence.computed, sequence.published, sequence.decoding = 0, 0, False

    def _adopt_pages(self, sequence: Sequence) -> None:
        """Swaps reserved pages for those that others have published since the sequence was admitted."""
        while (column := sequence.computed // PAGE_SIZE) < sequence.reusable_pages:
            if (page := self.pool.find(sequence.page_hash(column))) is None:
                return
            self.pool.share(page)
            self.pool.release([sequence.pages[column]])
            sequence.pages[column] = self._table_updates[sequence.batch_slot, column] = page
            sequence.published = column + 1
            self._advance(sequence, (column + 1) * PAGE_SIZE, cached=True)

    def _advance(self, sequence: Sequence, computed: int, cached: bool = False) -> None:
        sequence.computed = computed
        if (gained := min(computed, sequence.prompt_len) - sequence.prefilled) > 0:
            sequence.prefilled += gained
            sequence.cached_tokens += gained * cached
        # The ranks free an embedding only after this step, so it may be released as soon as the step is planned.
        while sequence.held and sequence.held[0][0].end <= computed:
            self.embeddings.release(sequence.held.pop(0)[1])

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.computed, len(sequence.tokens)) // PAGE_SIZE
        for column in range(sequence.published, full):
            if self.pool.publish(sequence.pages[column], sequence.page_hash(column), is_advertised(column)):
                self._newly_published.append(sequence.pages[column])
        sequence.published = full

    def _append_page(self, sequence: Sequence, page: int) -> None:
        self._table_updates[sequence.batch_slot, len(sequence.pages)] = page
        sequence.pages.append(page)
