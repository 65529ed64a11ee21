"""Computes the constraints' token masks in threads, so that a slow grammar delays only its own request.

One mask of an ambiguous grammar may take seconds, and cannot be interrupted. So a step waits for its masks only for a
moment. A sequence whose mask is late gets no token from that step, and sits out until the mask is ready. Late masks are
computed in the background, by one thread for each tenant, whose requests take turns.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from vl_engine.scheduler.scheduler import ScheduledBatch, Scheduler
from vl_engine.scheduler.sequence import Sequence
from vl_engine.structured.grammar import too_slow
from vl_engine.structured.masks import Masks, masks_of

_STEP_WAIT_S = 0.1  # for all of a step's masks; also the length of a turn in the background
# Of CPU time. No step waits for a request whose choices take longer together. A request fails once its single masks
# have taken `grammar_timeout_s` longer than this, or it would hold its batch slots for hours.
_QUICK_S = 0.05


@dataclass(eq=False)
class _RequestCost:
    """What the masks of one request's choices take."""

    choices: int  # that have not ended
    mask_s: float = 0.0  # the CPU time of the latest
    excess_s: float = 0.0  # beyond `_QUICK_S` a mask; quicker masks make up for it
    served_at: float = 0.0

    @property
    def step_s(self) -> float:
        return self.choices * self.mask_s

    def observe(self, seconds: float) -> None:
        self.mask_s, self.excess_s = seconds, max(self.excess_s + seconds - _QUICK_S, 0.0)
        self.served_at = time.monotonic()


_Task = tuple[Sequence, list[int], _RequestCost]  # with the sequence's draft


class MaskScheduler:
    """Only the loop's thread calls it. `later(handle, *arguments)` has that thread make a call."""

    def __init__(
        self, scheduler: Scheduler, vocab_size: int, max_seqs: int, timeout_s: float, later: Callable[..., None]
    ) -> None:
        self._scheduler, self._vocab_size, self._timeout_s, self._later = scheduler, vocab_size, timeout_s, later
        self._threads = ThreadPoolExecutor(max_seqs + 1, "masks")
        self._costs: dict[Sequence, _RequestCost] = {}  # of the constrained sequences
        self._queued: dict[str, list[Sequence]] = {}  # by tenant, for each tenant that has a thread
        self._ready: dict[Sequence, Masks] = {}  # from the background

    def add(self, choices: list[Sequence]) -> None:
        if choices[0].matcher or choices[0].params.structured_outputs:
            self._costs |= dict.fromkeys(choices, _RequestCost(len(choices)))

    def remove(self, sequence: Sequence) -> None:
        if cost := self._costs.pop(sequence, None):
            cost.choices -= 1
            self._ready.pop(sequence, None)

    def for_batch(self, batch: ScheduledBatch) -> dict[int, Masks]:
        """The masks that are ready in time, by index in `batch.sampled`. The other constrained sequences sit out."""
        if not self._costs:
            return {}
        indices = {sequence: index for index, sequence in enumerate(batch.sampled) if sequence in self._costs}
        masks = {sequence: self._ready.pop(sequence) for sequence in indices if sequence in self._ready}
        tasks = [
            (each, batch.drafts.get(indices[each], []), self._costs[each]) for each in indices if each not in masks
        ]
        tasks.sort(key=lambda task: task[2].step_s)
        late = [sequence for sequence, _, cost in tasks if cost.step_s > _QUICK_S]
        if quick := deque(tasks[: len(tasks) - len(late)]):
            results: dict[Sequence, Masks] = {}
            job = self._threads.submit(self._compute, quick, results)
            if wait([job], _STEP_WAIT_S).done:
                job.result()
                masks |= results
            else:
                late += (sequence for sequence, _, _ in _drained(quick))
                masks |= results.copy()
                job.add_done_callback(partial(self._later, self._overran, indices.keys() - masks.keys(), results))
        for sequence in indices:
            if sequence not in masks:
                self._scheduler.pause(sequence)
        self._queue(late)
        return {indices[sequence]: each for sequence, each in masks.items()}

    def _overran(self, late: set[Sequence], results: dict[Sequence, Masks], job: Future) -> None:
        """The mask that was under way when the step stopped waiting has been finished."""
        job.result()
        self._deliver({sequence: masks for sequence, masks in results.items() if sequence in late})

    def _queue(self, sequences: list[Sequence]) -> None:
        idle = {sequence.scheduling.tenant for sequence in sequences} - self._queued.keys()
        for sequence in sequences:
            self._queued.setdefault(sequence.scheduling.tenant, []).append(sequence)
        for tenant in idle:
            self._start_turn(tenant)

    def _start_turn(self, tenant: str) -> None:
        tasks: list[_Task] = [(each, [], self._costs[each]) for each in self._queued.pop(tenant) if not each.done]
        if tasks:
            self._queued[tenant] = []
            waiting = deque(sorted(tasks, key=lambda task: task[2].served_at))
            results: dict[Sequence, Masks] = {}
            job = self._threads.submit(self._compute, waiting, results, time.monotonic() + _STEP_WAIT_S)
            job.add_done_callback(partial(self._later, self._end_turn, tenant, waiting, results))

    def _end_turn(self, tenant: str, waiting: deque[_Task], results: dict[Sequence, Masks], job: Future) -> None:
        job.result()
        self._deliver(results)
        self._queued[tenant][:0] = (sequence for sequence, _, _ in waiting)
        self._start_turn(tenant)

    def _deliver(self, results: dict[Sequence, Masks]) -> None:
        for sequence, masks in results.items():
            if not sequence.done:
                self._ready[sequence] = masks
                self._scheduler.paused.discard(sequence)

    def _compute(self, tasks: deque[_Task], results: dict[Sequence, Masks], until: float = float("inf")) -> None:
        """Runs in a thread. The loop's thread may take tasks away meanwhile."""
        for sequence, draft, cost in _drained(tasks):
            assert sequence.matcher
            if cost.excess_s > self._timeout_s:
                results[sequence] = too_slow(sequence.params.structured_outputs)
                continue
            started = time.thread_time()
            results[sequence] = masks_of(sequence.matcher, draft, self._vocab_size)
            cost.observe((time.thread_time() - started) / (1 + len(draft)))
            if time.monotonic() > until:
                return


def _drained(tasks: deque[_Task]) -> Iterable[_Task]:
    """Each task goes to exactly one of the threads that do this."""
    with suppress(IndexError):
        while True:
            yield tasks.popleft()
