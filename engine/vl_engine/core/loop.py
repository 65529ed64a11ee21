"""The engine core's loop: take messages, plan a step, launch it, and read the results of the step before."""

import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from vl_engine.core.heap import trim_heap
from vl_engine.core.mask_scheduler import MaskScheduler
from vl_engine.core.outputs import OutputProcessor
from vl_engine.core.pixel_loader import PixelLoader
from vl_engine.core.rates import RateEstimator
from vl_engine.core.sequence_factory import SequenceFactory
from vl_engine.core.sequence_table import SequenceTable, failure_of
from vl_engine.errors import EngineDeadError
from vl_engine.layers.device import DeviceEvent
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.messages import Input, MediaFile, Output, Submit
from vl_engine.protocol.stats import Counters, EngineStats
from vl_engine.protocol.step import StepPlan
from vl_engine.scheduler.cache import CacheManager
from vl_engine.scheduler.drafts.head import HeadDrafts
from vl_engine.scheduler.drafts.proposer import Proposer
from vl_engine.scheduler.embeddings import EmbeddingEntry
from vl_engine.scheduler.planner import Step, StepPlanner
from vl_engine.scheduler.sequence import Sequence
from vl_engine.scheduler.snapshot import snapshot
from vl_engine.worker.executor import Executor
from vl_engine.worker.worker import Sampling, StepResult

_BUSY_STATS_S = 0.25
_POLL_S = 0.002
_IDLE_STATS_S = 0.5  # they are also the heartbeat


class InFlightStep(NamedTuple):
    step: Step
    result: StepResult
    idle_since: DeviceEvent | None  # the end of the step before, if this one could not be launched ahead of it


class EngineCore:
    """All its state belongs to the thread that calls `run` or `step`. Other threads only call `post`."""

    def __init__(
        self,
        executor: Executor,
        factory: SequenceFactory,
        cache: CacheManager,
        limits: EngineLimits,
        send: Callable[[Output], None],
        proposer: Proposer | None = None,
        head: HeadDrafts | None = None,
    ) -> None:
        model = executor.model
        self.executor, self.counters = executor, Counters()
        self._factory, self._send, self._overlap = factory, send, limits.overlap
        self.rates = RateEstimator(model.config, model.copier.device.type == "cuda", model.tp.size, limits.overlap)
        self.planner = StepPlanner(
            cache,
            limits,
            model.config.vision.depth,
            executor.encoders,
            self.counters,
            self.rates.step_cost,
            proposer,
            head,
        )
        self.scheduler = self.planner.scheduler
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._pixels = PixelLoader(send, partial(self._later, self._loaded))
        self._masks = MaskScheduler(
            self.scheduler, model.config.vocab_size, limits.max_seqs, factory.grammar_timeout_s, self._later
        )
        self.sequences = SequenceTable(factory, self.planner, self._masks, send, self._later)
        self._outputs = OutputProcessor(self.scheduler, self.sequences, self.counters)
        self._in_flight: InFlightStep | None = None

    @property
    def busy(self) -> bool:
        return bool(self.sequences.by_id or self._in_flight or self.planner.encoder.busy or not self._inbox.empty())

    def post(self, message: Input) -> None:
        if isinstance(message, Submit):
            self._later(self._add, self._factory.sequences(message))
        elif isinstance(message, MediaFile):
            self._pixels.provide(message.key, message.source)
        else:
            self._later(self.sequences.abort, message.seq_ids)

    def stats(self) -> EngineStats:
        return snapshot(self.scheduler, self.rates.rates, self.counters, self.planner.adapters.queue)

    def run(self) -> None:
        stats_sent, checked_requests = 0.0, 0
        while True:
            worked = self.step()
            idle = not worked and not self.planner.is_polling
            if idle or time.monotonic() - stats_sent > _BUSY_STATS_S:
                self._send(self.stats())
                stats_sent = time.monotonic()
            if not worked and not self.wait(_IDLE_STATS_S if idle else _POLL_S) and idle:
                self.executor.ping()
                if not self.busy and checked_requests != self.counters.requests:  # once: it reads every page
                    checked_requests = self.counters.requests
                    self.check_idle()
                    trim_heap()

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        self._read_inbox()
        previous, idle_since = self._in_flight, None
        if previous and self.planner.needs_result(previous.step):
            idle_since = previous.result.end
            self._collect()
        step = self.planner.plan(time.perf_counter(), self._in_flight.step if self._in_flight else None)
        self._load_media()
        self.executor.execute(step.plan)
        self._collect()  # while the device runs this step, so that sampling sees every earlier token
        result = self.executor.finish(self._sampling(step))
        self.sequences.fail_all(self.planner.commit(step, result))
        self._in_flight = InFlightStep(step, result, idle_since) if step.has_work else None
        if not self._overlap:
            self._collect()
        return previous is not None or step.has_work

    def wait(self, seconds: float) -> bool:
        """Sleeps until something arrives, and handles it. Returns False if nothing did."""
        try:
            handle = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return False
        handle()
        return True

    def check_idle(self) -> None:
        """Stops the engine if a page, a slot or an embedding has leaked. It is idle, so no request is lost with it."""
        if leaks := self.planner.leaks():
            raise EngineDeadError(f"The engine is idle, but {', and '.join(leaks)}.")
        self.executor.execute(StepPlan(self.scheduler.embeddings.take_dropped()))
        if self.executor.embedding_keys != self.scheduler.embeddings.pieces.keys():
            raise EngineDeadError("The engine is idle, but its embeddings are not those that the scheduler lists.")

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _load_media(self) -> None:
        self._pixels.advance(self.scheduler.embeddings.take_new(), self.scheduler.running)

    def _sampling(self, step: Step) -> Sampling:
        return Sampling(step.batch.sampled, self.planner.known_drafts(step), self._masks.for_batch(step.batch))

    def _collect(self) -> None:
        """Reads the step in flight, if there is one. This is the only place where the host waits for the device."""
        if in_flight := self._in_flight:
            self._in_flight = None
            in_flight.result.end.wait()
            self._record_times(*in_flight)
            if output := self._outputs.process(in_flight.step.batch, in_flight.result):
                self._send(output)
            self.planner.read(in_flight.step, in_flight.result)

    def _record_times(self, step: Step, result: StepResult, idle_since: DeviceEvent | None) -> None:
        if result.encoded:
            seconds, patches = result.decoder_start.seconds_since(result.start), sum(step.patches.values())
            self.rates.encoder.observe(seconds, 1, patches)
            for entry, share in step.patches.items():
                entry.encode_s += seconds * share / patches
        if result.decoded:
            batch, seconds = step.batch, result.end.seconds_since(result.decoder_start)
            self.counters.steps += 1
            self.rates.decoder.observe(seconds, 1, batch.chunk_tokens, batch.decode_tokens)
            self.rates.observe_wait(result.start.seconds_since(idle_since) if idle_since else None, len(batch.decodes))
            for chunk in batch.chunks:
                chunk.sequence.prefill.seconds += seconds

    def _add(self, choices: list[Sequence]) -> None:
        self.counters.requests += 1
        self.sequences.add(choices)

    def _loaded(self, entry: EmbeddingEntry, result: Future) -> None:
        self._pixels.finish(entry)
        if error := failure_of(result, "An image or video could not be decoded."):
            self.sequences.fail_all((sequence, error) for sequence in self.scheduler.holders(entry))
        elif entry.holders:  # otherwise its requests were aborted meanwhile
            pieces, entry.load_s = result.result()
            self.scheduler.embeddings.add_pieces(entry, pieces)
            self.counters.decoded_media += 1

    def _later(self, handle: Callable[..., None], *arguments: object) -> None:
        """Hands a call to the loop's thread."""
        self._inbox.put(partial(handle, *arguments))
