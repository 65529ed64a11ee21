"""Joins the scheduler's tokens, the encoder's batch and the adapters' work into one `StepPlan`."""

import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from vl_engine.errors import EngineError
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.stats import Counters
from vl_engine.protocol.step import StepPlan
from vl_engine.scheduler.adapter_loader import AdapterLoader
from vl_engine.scheduler.adapters import AdapterQueue
from vl_engine.scheduler.cache import CacheManager
from vl_engine.scheduler.drafts.proposer import Proposer, StepCost
from vl_engine.scheduler.embeddings import EmbeddingCache, EmbeddingEntry
from vl_engine.scheduler.encoder_batcher import EncoderBatcher
from vl_engine.scheduler.scheduler import ScheduledBatch, Scheduler
from vl_engine.scheduler.sequence import Sequence, Status
from vl_engine.scheduler.step_inputs import build_inputs

if TYPE_CHECKING:
    from vl_engine.worker.worker import StepResult

logger = logging.getLogger(__name__)

_IMAGE_TOO_LARGE = "The vision encoder ran out of memory. Send a smaller image, or lower max_pixels."
_TOKEN_TOO_LARGE = "The device ran out of memory, even for one token of this request."


class Step(NamedTuple):
    """A plan, with the sequences and media that it is for."""

    plan: StepPlan
    batch: ScheduledBatch
    patches: dict[EmbeddingEntry, float]  # see `EncoderBatcher.patches`

    @property
    def has_work(self) -> bool:
        return bool(self.plan.decoder or self.plan.encoder or (self.plan.adapters and self.plan.adapters.installs))


class StepPlanner:
    """For each step, call `plan`, and `commit` once the ranks have launched it."""

    def __init__(
        self,
        cache: CacheManager,
        limits: EngineLimits,
        vision_depth: int,
        encoders: int,  # ranks that take different images
        counters: Counters,
        step_cost: Callable[[int], StepCost],
        proposer: Proposer | None,
    ) -> None:
        embeddings = EmbeddingCache(limits.embedding_tokens)
        self.scheduler = Scheduler(cache, embeddings, limits.max_seqs, limits.step_tokens, limits.max_logits)
        self.encoder = EncoderBatcher(embeddings, limits.step_patches, vision_depth, encoders, counters)
        self.adapters = AdapterLoader(AdapterQueue(limits.adapter_slots, limits.host_adapters), self.scheduler.add)
        self.proposer, self._step_cost, self._counters = proposer, step_cost, counters

    @property
    def is_polling(self) -> bool:
        """Whether it waits for something of which no message will tell: an adapter's file, or a deferral's end."""
        return bool(self.scheduler.policy.deferred) or self.adapters.busy

    def add(self, sequence: Sequence) -> None:
        if sequence.adapter and self.adapters.queue.slots:
            sequence.status = Status.WAITING_FOR_ADAPTER
            self.adapters.queue.add(sequence)
        else:
            self.scheduler.add(sequence)

    def remove(self, sequence: Sequence, trusted: bool) -> None:
        if not (sequence.adapter and self.adapters.queue.slots and self.adapters.queue.remove(sequence)):
            self.scheduler.remove(sequence, trusted)
            if self.proposer:
                self.proposer.end(sequence, trusted)

    def needs_result(self, unread: Step) -> bool:
        """Whether to read a step before planning the next one, although the device then waits."""
        if not (self.proposer and unread.batch):
            return False
        running = self.scheduler.running
        return bool(unread.batch.drafts) or self.proposer.worth_waiting(running, self._step_cost(len(running)))

    def plan(self, now: float, unread: Step | None) -> Step:
        scheduler, drafts = self.scheduler, None
        if self.proposer and not (unread and unread.batch.sampled):
            drafts = self.proposer.propose(scheduler.running, self._step_cost(len(scheduler.running)))
        adapters = self.adapters.plan()
        scheduler.admit(now)
        wanted, encoder = scheduler.to_encode(), None
        if wanted or not scheduler.policy.deferred:
            encoder = self.encoder.plan(*self.adapters.with_one_encoder(wanted))
        dropped = scheduler.embeddings.take_dropped()  # those that this step releases are still read by it
        batch = scheduler.schedule(drafts)
        decoder = self.adapters.with_slots(build_inputs(batch)) if batch else None
        return Step(
            StepPlan(dropped, adapters, encoder, decoder), batch, self.encoder.patches(encoder) if encoder else {}
        )

    def commit(self, step: Step, result: "StepResult") -> Iterator[tuple[Sequence, EngineError]]:
        """Keeps what the ranks could launch, and rolls back the rest. Yields the sequences that must fail."""
        plan, scheduler = step.plan, self.scheduler
        if plan.adapters and result.adapters:
            yield from self.adapters.commit(plan.adapters, result.adapters)
        too_large = None
        if plan.encoder and result.encoded:
            self.encoder.commit(plan.encoder)
        elif plan.encoder:
            too_large = self.encoder.roll_back(plan.encoder)
        failures = [(each, _IMAGE_TOO_LARGE) for each in scheduler.holders(too_large)] if too_large else []
        if plan.decoder and not result.decoded:
            scheduler.roll_back()
            if result.encoded or not plan.encoder or too_large:  # or it may only have lacked the encoder's output
                self._counters.out_of_memory += 1
                logger.warning(
                    "A step of %d tokens ran out of memory. The next are smaller.", len(plan.decoder.kv_slots)
                )
                if sequence := scheduler.shrink_steps(step.batch):
                    failures.append((sequence, _TOKEN_TOO_LARGE))
        yield from ((sequence, EngineError(message)) for sequence, message in failures)

    def leaks(self) -> list[str]:
        """What is amiss, given that no sequence is left."""
        return self.scheduler.leaks() + self.adapters.queue.leaks()
