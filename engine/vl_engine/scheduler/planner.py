"""Joins the scheduler's tokens, the encoder's batch and the adapters' work into one `StepPlan`."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from vl_engine.errors import EngineError
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.stats import Counters
from vl_engine.protocol.step import StepInputs, StepPlan
from vl_engine.scheduler.adapter_loader import AdapterLoader
from vl_engine.scheduler.adapters import AdapterQueue
from vl_engine.scheduler.cache import CacheManager
from vl_engine.scheduler.drafts.head import HeadDrafts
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
        head: HeadDrafts | None,
    ) -> None:
        embeddings = EmbeddingCache(limits.embedding_tokens)
        self.scheduler = Scheduler(cache, embeddings, limits.max_seqs, limits.step_tokens, limits.max_logits)
        self.encoder = EncoderBatcher(embeddings, limits.step_patches, vision_depth, encoders, counters)
        self.adapters = AdapterLoader(AdapterQueue(limits.adapter_slots, limits.host_adapters), self.scheduler.add)
        self.proposer, self.head, self._step_cost, self._counters = proposer, head, step_cost, counters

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
            if self.head:
                self.head.end(sequence)

    def needs_result(self, unread: Step) -> bool:
        """Whether to read a step before planning the next one, although the device then waits."""
        if not (self.proposer and unread.batch):
            return False
        # The head's drafts need no wait, so another source must gain more than they do.
        free, gain = (self.head.most, self.head.expected_tokens) if self.head else (0, 0.0)
        if any(len(draft) > free for draft in unread.batch.drafts.values()):
            return True
        cost = self._step_cost(len(self.scheduler.running))
        return self.proposer.worth_waiting(
            self.scheduler.running, cost._replace(wait_s=cost.wait_s + gain * cost.step_s)
        )

    def plan(self, now: float, unread: Step | None) -> Step:
        scheduler, drafts = self.scheduler, self._drafts(unread)
        adapters = self.adapters.plan()
        scheduler.admit(now)
        wanted, encoder = scheduler.to_encode(), None
        if wanted or not scheduler.policy.deferred:
            encoder = self.encoder.plan(*self.adapters.with_one_encoder(wanted))
        dropped = scheduler.embeddings.take_dropped()  # those that this step releases are still read by it
        batch = scheduler.schedule(drafts, self._lookahead())
        decoder = self._inputs(batch) if batch else None
        return Step(
            StepPlan(dropped, adapters, encoder, decoder), batch, self.encoder.patches(encoder) if encoder else {}
        )

    def read(self, step: Step, result: "StepResult") -> None:
        """Once the step has run, and its tokens have been appended."""
        if self.head and result.sampled:
            rows = len(step.batch.sampled)
            self.head.read(step.batch.sampled, [[]] * rows if result.guesses is None else result.guesses.tolist())

    def known_drafts(self, step: Step) -> Mapping[int, list[int]]:
        """Once the step before has been read."""
        if self.head:
            self.head.fill_in(step.batch)
        return step.batch.drafts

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

    def _drafts(self, unread: Step | None) -> Mapping[Sequence, list[int]]:
        running = self.scheduler.running
        drafts: Mapping[Sequence, list[int]] = {}
        if self.proposer and not (unread and unread.batch.sampled):
            drafts = self.proposer.propose(running, self._step_cost(len(running)))
        return self.head.propose(running, drafts) if self.head else drafts

    def _lookahead(self) -> int:
        """The head keeps a key and a value for each of its guesses but the last."""
        sequences = len(self.scheduler.running)
        return max(self.head.choose_length(sequences, self._step_cost(sequences)) - 1, 0) if self.head else 0

    def _inputs(self, batch: ScheduledBatch) -> StepInputs:
        inputs = self.adapters.with_slots(build_inputs(batch))
        return self.scheduler.cache.with_states(self.head.with_inputs(batch, inputs) if self.head else inputs)
