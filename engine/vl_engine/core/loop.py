"""The engine core's loop: take messages, schedule a step, launch it, and read the results of the step before."""

import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from vl_engine.core.adapter_loader import AdapterLoader, with_one_encoder
from vl_engine.core.encoder_batcher import EncoderBatcher, EncoderWork
from vl_engine.core.heap import trim_heap
from vl_engine.core.mask_scheduler import MaskScheduler
from vl_engine.core.outputs import SchedulerOutputProcessor
from vl_engine.core.pixel_loader import PixelLoader
from vl_engine.core.rates import RateEstimator
from vl_engine.core.sequence_factory import SequenceFactory, set_grammar
from vl_engine.errors import EngineDeadError, EngineError, RequestError
from vl_engine.layers.device import DeviceEvent, unless_out_of_memory
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.messages import Failed, Input, MediaFile, Output, Submit
from vl_engine.protocol.request import Failure
from vl_engine.protocol.stats import Counters, EngineStats
from vl_engine.protocol.step import StepInputs
from vl_engine.scheduler.adapters import with_adapter_slots
from vl_engine.scheduler.drafts.proposer import Proposer
from vl_engine.scheduler.embeddings import EmbeddingCache, EmbeddingEntry
from vl_engine.scheduler.pages import PagePool
from vl_engine.scheduler.scheduler import ScheduledStep, Scheduler
from vl_engine.scheduler.sequence import Sequence
from vl_engine.scheduler.snapshot import snapshot
from vl_engine.scheduler.step_inputs import build_inputs, sampled_positions
from vl_engine.worker.executor import Executor
from vl_engine.worker.sampling.sampler import Sampler, SamplerOutput

logger = logging.getLogger(__name__)

_BUSY_STATS_S = 0.25
_DEFERRED_POLL_S = 0.002
_ADAPTER_POLL_S = 0.005  # while the ranks read one
_IDLE_STATS_S = 0.5  # they are also the heartbeat


@dataclass(frozen=True)
class InFlightStep:
    """A step that the device may still be running."""

    encoder: EncoderWork | None
    step: ScheduledStep | None
    sampler_output: SamplerOutput | None
    events: tuple[DeviceEvent, DeviceEvent, DeviceEvent]  # before the encoder, before the decoder, after the sampler
    prompt_logprobs: list[list[Tensor]]  # see `ModelRunner.take_prompt_logprobs`
    idle_since: DeviceEvent | None  # the end of the step before, if drafts kept this one from being launched ahead


class EngineCore:
    """All its state belongs to the thread that calls `run` or `step`. Other threads only call `post`."""

    def __init__(
        self,
        executor: Executor,
        sampler: Sampler,
        factory: SequenceFactory,
        pool: PagePool,
        limits: EngineLimits,
        send: Callable[[Output], None],
        proposer: Proposer | None = None,
    ) -> None:
        model = executor.worker.model
        self.executor, self.counters = executor, Counters()
        embeddings = EmbeddingCache(limits.embedding_tokens)
        self.scheduler = Scheduler(pool, embeddings, limits.max_seqs, limits.step_tokens, limits.max_logits)
        self._sampler, self._factory, self._send = sampler, factory, send
        self._copier, self._overlap = model.copier, limits.overlap
        self.proposer = proposer
        self._encoder = EncoderBatcher(executor, self.scheduler.embeddings, limits.step_patches, self.counters)
        self._outputs = SchedulerOutputProcessor(self.scheduler, self.counters, self._end, self._fail)
        self.rates = RateEstimator(model.config, model.copier.device.type == "cuda", model.tp.size, limits.overlap)
        self._sequences: dict[int, Sequence] = {}  # by seq_id; one whose grammar is compiling is not scheduled yet
        self._compiling: dict[int, Future] = {}  # by seq_id
        self.adapters = AdapterLoader(executor, limits, self._fail) if limits.adapter_slots else None
        self._in_flight: InFlightStep | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._pixels = PixelLoader(self._copier, send, partial(self._later, self._loaded))
        self._masks = MaskScheduler(
            self.scheduler, model.config.vocab_size, limits.max_seqs, factory.grammar_timeout_s, self._later
        )

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._in_flight or self._encoder.busy or not self._inbox.empty())

    def post(self, message: Input) -> None:
        if isinstance(message, Submit):
            self._inbox.put(partial(self._add, self._factory.sequences(message)))
        elif isinstance(message, MediaFile):
            self._pixels.provide(message.key, message.source)
        else:
            self._inbox.put(partial(self._abort, message.seq_ids))

    def stats(self) -> EngineStats:
        return snapshot(self.scheduler, self.rates.rates, self.counters, self.adapters.queue if self.adapters else None)

    def run(self) -> None:
        stats_sent, checked_requests = 0.0, 0
        while True:
            worked = self.step()
            if not worked and self.scheduler.deferred:  # they wait a moment for an urgent prompt's pixels
                self.wait(_DEFERRED_POLL_S)
                continue
            reading = self.adapters and self.adapters.reading
            if not (worked or reading) or time.monotonic() - stats_sent > _BUSY_STATS_S:
                self._send(self.stats())
                stats_sent = time.monotonic()
            if not worked and reading:
                self.wait(_ADAPTER_POLL_S)
            elif not worked and not self.wait(_IDLE_STATS_S):
                self.executor.ping()
                if not self.busy and checked_requests != self.counters.requests:  # once: it reads every page
                    checked_requests = self.counters.requests
                    self.check_idle()
                    trim_heap()

    def wait(self, seconds: float) -> bool:
        """Sleeps until something arrives, and handles it. Returns False if nothing did."""
        try:
            handle = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return False
        handle()
        return True

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        waited_for = self._in_flight if self._drafts_need_tokens() else None
        collected = waited_for is not None and self._collect()
        drafts = None
        if self.proposer and not (self._in_flight and self._in_flight.sampler_output):
            drafts = self.proposer.propose(self.scheduler.running, self.rates.step_cost(len(self.scheduler.running)))
        for sequence in self.adapters.advance() if self.adapters else ():
            self.scheduler.add(sequence)
        self.scheduler.admit(time.perf_counter())
        self._sync_embeddings()
        start = self._copier.record_event()
        wanted, adapter_slot = self.scheduler.to_encode(), -1
        if self.adapters and wanted:
            wanted, adapter_slot = with_one_encoder(wanted, self.scheduler.running)
        encoder = self._encoder.advance(wanted, adapter_slot) if wanted or not self.scheduler.deferred else None
        if encoder and encoder.too_large:
            message = "The vision encoder ran out of memory. Send a smaller image, or lower max_pixels."
            self._fail_holders(encoder.too_large, EngineError(message))
        middle = self._copier.record_event()
        step = self.scheduler.schedule(drafts)
        inputs = build_inputs(step) if step else None
        if inputs and self.adapters:
            inputs = with_adapter_slots(inputs, self.scheduler.running)
        fitted = inputs is None or self.executor.forward(inputs)
        # The device runs this step's forward pass while the host reads the step before. Sampling comes after that
        # read, so penalties and grammars see every earlier token.
        worked = self._collect() or bool(encoder or step or collected)
        sampler_output = None
        if step and inputs and step.sampled:
            sampler_output = unless_out_of_memory(partial(self._sample, step, inputs)) if fitted else None
            fitted = sampler_output is not None
            tokens = sampler_output.tokens if sampler_output else None
            self.executor.worker.model_runner.keep_sampled(len(inputs.logits_indices), tokens)
        if step and not fitted:
            self._roll_back(step)
            step = None
        if encoder or step:
            events = start, middle, self._copier.record_event()
            scores = self.executor.worker.model_runner.take_prompt_logprobs()
            idle_since = waited_for.events[2] if waited_for else None
            self._in_flight = InFlightStep(encoder, step, sampler_output, events, scores, idle_since)
            if not self._overlap:
                self._collect()
        return worked

    def check_idle(self) -> None:
        """Stops the engine if a page or an embedding has leaked. It is idle, so no request is lost with it."""
        self.scheduler.check_idle()
        if self.adapters and (leaks := self.adapters.queue.leaks()):
            raise EngineDeadError(f"The engine is idle, but {leaks[0]}.")
        self._sync_embeddings()
        if self.executor.worker.encoder_runner.embeddings.keys() != self.scheduler.embeddings.entries.keys():
            raise EngineDeadError("The engine is idle, but its embeddings are not those that the scheduler lists.")

    def _drafts_need_tokens(self) -> bool:
        """Whether to read the step in flight before planning the next one, although the device then waits."""
        if not (self.proposer and self._in_flight and self._in_flight.step):
            return False
        running, cost = self.scheduler.running, self.rates.step_cost(len(self.scheduler.running))
        return bool(self._in_flight.step.drafts) or self.proposer.worth_waiting(running, cost)

    def _sample(self, step: ScheduledStep, inputs: StepInputs) -> SamplerOutput:
        logits = self.executor.worker.model_runner.take_logits()
        masks = self._masks.for_step(step)
        return self._sampler.sample(logits, step.sampled, *sampled_positions(step, inputs), step.drafts, masks)

    def _roll_back(self, step: ScheduledStep) -> None:
        self.counters.out_of_memory += 1
        tokens = step.decode_tokens + step.chunk_tokens
        logger.warning("A step of %d tokens ran out of memory. Its requests go on in smaller steps.", tokens)
        if (sequence := self.scheduler.roll_back(step)) and not sequence.done:
            self._fail(sequence, EngineError("The device ran out of memory, even for one token of this request."))

    def _collect(self) -> bool:
        """Reads the step in flight, if there is one. This is the only place where the host waits for the device."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            return False
        start, middle, end = in_flight.events
        end.wait()
        if in_flight.encoder and (patches := sum(in_flight.encoder.patches.values())):
            seconds = middle.seconds_since(start)
            self.rates.encoder.observe(seconds, 1, patches)
            for entry, share in in_flight.encoder.patches.items():
                entry.encode_s += seconds * share / patches
        if step := in_flight.step:
            seconds = end.seconds_since(middle)
            self.counters.steps += 1
            self.rates.decoder.observe(seconds, 1, step.chunk_tokens, step.decode_tokens)
            waited_s = start.seconds_since(in_flight.idle_since) if in_flight.idle_since else None
            self.rates.observe_wait(waited_s, len(step.decodes))
            for chunk in step.chunks:
                chunk.sequence.prefill_s += seconds
            if in_flight.prompt_logprobs:
                self._outputs.add_prompt_logprobs(step, in_flight.prompt_logprobs)
            if in_flight.sampler_output:
                self._send(self._outputs.process(step, in_flight.sampler_output))
        return True

    def _add(self, sequences: list[Sequence]) -> None:
        self.counters.requests += 1
        self._masks.add(sequences)
        for sequence in sequences:
            self._sequences[sequence.seq_id] = sequence
            if matcher := self._factory.start_matcher(sequence):
                self._compiling[sequence.seq_id] = matcher
                matcher.add_done_callback(partial(self._later, self._compiled, sequence))
            else:
                self._enqueue(sequence)

    def _compiled(self, sequence: Sequence, result: Future) -> None:
        if sequence.done:
            return
        if error := _failure(result, "The grammar could not be compiled."):
            self._fail(sequence, error)
        else:
            del self._compiling[sequence.seq_id]
            set_grammar(sequence, result.result())
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.adapter and self.adapters:
            self.adapters.queue.add(sequence)
        else:
            self.scheduler.add(sequence)

    def _abort(self, seq_ids: tuple[int, ...]) -> None:
        for seq_id in seq_ids:
            if sequence := self._sequences.get(seq_id):
                self._end(sequence)

    def _end(self, sequence: Sequence, trusted: bool = True) -> None:
        del self._sequences[sequence.seq_id]
        self._masks.remove(sequence)
        if sequence.seq_id in self._compiling:
            self._compiling.pop(sequence.seq_id).cancel()
            sequence.done = True
        elif sequence.adapter and self.adapters and self.adapters.queue.remove(sequence):
            sequence.done = True  # before its adapter had a slot
        else:
            self.scheduler.remove(sequence, trusted)
            if self.proposer:
                self.proposer.end(sequence, trusted)

    def _fail(self, sequence: Sequence, error: Failure, trusted: bool = True) -> None:
        self._end(sequence, trusted)
        self._send(Failed(sequence.seq_id, error))

    def _fail_holders(self, entry: EmbeddingEntry, error: Failure) -> None:
        for sequence in self.scheduler.running.copy():
            if any(held is entry for _, held in sequence.held):
                self._fail(sequence, error)

    def _sync_embeddings(self) -> None:
        """Frees what the scheduler has evicted, and starts to decode what it newly needs."""
        cache = self.scheduler.embeddings
        if cache.to_drop:
            self.executor.drop(cache.to_drop)
        self._pixels.advance(cache.to_load, self.scheduler.running)
        cache.to_drop, cache.to_load = [], []

    def _loaded(self, entry: EmbeddingEntry, result: Future) -> None:
        self._pixels.finish(entry)
        if error := _failure(result, "An image or video could not be decoded."):
            self._fail_holders(entry, error)
        elif entry.holders:  # otherwise its requests were aborted meanwhile
            entry.pixels, entry.load_s = result.result()
            self.counters.decoded_media += 1

    def _later(self, handle: Callable[..., None], *arguments: object) -> None:
        """Hands a background job's result to the loop's thread."""
        self._inbox.put(partial(handle, *arguments))


def _failure(result: Future, message: str) -> Failure | None:
    """A background job's error, in a form that is fit to show to the user."""
    error = result.exception()
    if error is None or isinstance(error, RequestError):
        return error
    logger.error(message, exc_info=error)
    return EngineError(message)
