"""The order in which sequences are served when they differ in priority or tenant. Otherwise it is that of arrival.

The most urgent go first. Among equally urgent tenants, each one's first sequence goes before any one's later ones,
counted by the share of the engine that the tenant's earlier sequences take.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from vl_engine.protocol.request import AGEING_S, SchedulingClass
from vl_engine.scheduler.sequence import Sequence

_AGEING_PERIOD_S = 1.0
_DEFERRAL = 0.25  # of the last full step's time


class Priority(NamedTuple):
    """A sequence's place in the order: lower goes first. A share is of the batch or the KV cache, whichever is more."""

    level: float  # among tenants
    share_before: float  # of its tenant's sequences that go before it
    tenant_share: float  # of all its tenant's sequences
    share: float  # its own


class Policy:
    def __init__(self, max_seqs: int, kv_tokens: int) -> None:
        self.priorities: dict[Sequence, Priority] = {}  # in the order of service; cleared when it is out of date
        self.deferred: set[Sequence] = set()  # running, but left out of this step so that it is short
        self._max_seqs, self._kv_tokens = max_seqs, kv_tokens
        self._classes: Counter[SchedulingClass] = Counter()  # the sequences of each
        self._aged: set[Sequence] = set()  # they waited so long that they go first, and no priority preempts them
        self._preempted_at: dict[Sequence, float] = {}
        self._now = self._last_step_s = self._aged_at = self._defer_until = 0.0

    @property
    def is_first_come(self) -> bool:
        """Whether all sequences have one tenant and priority."""
        return len(self._classes) < 2

    def add(self, sequence: Sequence) -> None:
        self._classes[sequence.scheduling] += 1
        self.priorities = {}

    def remove(self, sequence: Sequence, others_wait: bool) -> None:
        self._classes[sequence.scheduling] -= 1
        if not self._classes[sequence.scheduling]:
            del self._classes[sequence.scheduling]
        self._aged.discard(sequence)
        self._preempted_at.pop(sequence, None)
        if others_wait or self.is_first_come:
            self.priorities = {}

    def note_preemption(self, sequence: Sequence) -> None:
        if sequence.uncomputed <= 1:  # one that is cut off in its prefill has not had its turn, and goes on ageing
            self._preempted_at[sequence] = self._now
        self.priorities = {}

    def start_step(self, now: float) -> None:
        self._last_step_s, self._now = now - self._now, now
        if self.is_first_come:
            self.deferred.clear()

    def age(self, running: list[Sequence], waiting: Iterable[Sequence]) -> None:
        """Moves the sequence that has waited longest to the front, once it is due and the one before it has begun."""
        if self._now - self._aged_at < _AGEING_PERIOD_S:
            return
        self._aged_at = self._now
        stalled = [sequence for sequence in running if sequence.uncomputed > 1] + list(waiting)
        since = {sequence: max(sequence.arrival, self._preempted_at.get(sequence, 0.0)) for sequence in stalled}
        if since and self._aged.isdisjoint(stalled):
            longest = min(since, key=since.__getitem__)
            if self._now - since[longest] >= AGEING_S:
                self._aged.add(longest)
                self.priorities = {}

    def rank(self, sequences: Iterable[Sequence]) -> None:
        """Fills `priorities`. Equals keep the order in which they were given."""
        shares: dict[str, float] = defaultdict(float)
        entries = []
        for each in sorted(sequences, key=lambda each: -math.inf if each in self._aged else each.scheduling.priority):
            tenant, share = each.scheduling.tenant, max(len(each.tokens) / self._kv_tokens, 1 / self._max_seqs)
            entries.append((each, -math.inf if each in self._aged else each.scheduling.level, shares[tenant], share))
            shares[tenant] += share
        ranked = [(s, Priority(level, before, shares[s.scheduling.tenant], own)) for s, level, before, own in entries]
        self.priorities = dict(sorted(ranked, key=lambda pair: pair[1]))

    def is_preempted_by(self, later: Sequence, first: Sequence, priorities: dict[Sequence, Priority]) -> bool:
        """Whether `later` should be preempted or held back for `first`, and not only come after it."""
        if later in self._aged or first in self._aged:
            return False
        if later.scheduling.tenant == first.scheduling.tenant:
            return later.scheduling.priority > first.scheduling.priority
        theirs, ours = priorities[later], priorities[first]
        if theirs.level != ours.level:
            return theirs.level > ours.level
        # The factor keeps two busy tenants from preempting each other by turns.
        return theirs.share_before > 0 and theirs.share_before + theirs.share >= 2 * (ours.share_before + ours.share)

    def defer(self, running: list[Sequence]) -> None:
        """Holds back the less urgent prompts while the first one's media are decoded and it is prefilled.

        A full step follows after a fraction of the last one's time, or urgent prompts would leave the device idle.
        """
        if not self.deferred:
            self._defer_until = self._now + _DEFERRAL * self._last_step_s
        elif self._now >= self._defer_until:
            self.deferred = set()
            return
        prompts = [sequence for sequence in running if not sequence.decoding and not sequence.prefill.reported]
        self.deferred = {later for later in prompts[1:] if self.is_preempted_by(later, prompts[0], self.priorities)}
