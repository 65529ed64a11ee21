"""The client of an engine's processes: it submits requests, and detokenises their output. It imports no torch."""

import asyncio
import dataclasses
import itertools
import logging
import pickle
import threading
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Self

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.client.detokenizer import Detokenizer
from vl_engine.client.repetition import RepetitionDetector
from vl_engine.client.supervisor import Supervisor
from vl_engine.client.unread import UnreadUpdates
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineDeadError, RequestError
from vl_engine.lora.store import check_adapter, with_adapter_defaults
from vl_engine.planning.limits import check_split
from vl_engine.protocol.context import room_for_answer, too_long
from vl_engine.protocol.messages import Abort, Failed, FileRequest, MediaFile, StepOutput, Submit
from vl_engine.protocol.request import Failure, PixelSource, Report, Request, Update
from vl_engine.sampling_params import RepetitionDetectionParams

logger = logging.getLogger(__name__)

Deliver = Callable[[Update | Failure], None]
FetchFile = Callable[[bytes], None]  # takes a `Media.key`, and sees to it that `EngineClient.provide` is called


@dataclass(slots=True)
class _SequenceState:
    """One choice of a request."""

    request: Request
    index: int
    deliver: Deliver
    fetch: FetchFile | None
    detokenizer: Detokenizer
    detector: RepetitionDetector | None
    report: Report = field(default_factory=Report)
    first_token_at: float = 0.0


class EngineClient:
    """Thread-safe. Construction blocks until the model is ready, or raises StartupError."""

    def __init__(
        self, settings: EngineSettings, tokenizer: Tokenizer | None = None, measure_rates: bool = False
    ) -> None:
        """`measure_rates` makes start-up time a few requests, so that `stats.rates` is right from the first."""
        self.checkpoint = Checkpoint.from_settings(settings)
        check_split(self.checkpoint.config, settings)
        self.settings = settings = with_adapter_defaults(settings)
        self._supervisor = Supervisor(settings.replace(revision=self.checkpoint.revision), measure_rates=measure_rates)
        try:
            self.tokenizer = tokenizer or Tokenizer(self.checkpoint)  # while the ranks import torch
            ready = self._supervisor.wait_until_ready()
        except BaseException:
            self._supervisor.stop()
            raise
        self.info, self.stats = ready.info, ready.stats
        self._lock = threading.Lock()  # guards the three below
        self._sequences: dict[int, _SequenceState] = {}
        self._requests: dict[str, set[int]] = {}  # the sequences that have not ended
        self._death: str | None = None
        self._seq_ids = itertools.count()
        threading.Thread(target=self._read, name="engine-reader", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, request: Request, deliver: Deliver, fetch: FetchFile | None = None) -> None:
        """The callbacks run on the engine's reader thread, and must be quick. A failure ends all the choices.

        A request that lacks its files needs `fetch`.
        """
        request = self._fitted(request)
        params, sequences = request.params, {}
        loops = RepetitionDetectionParams.of(params.repetition_detection or False)
        for choice in request.choices:
            detokenizer = Detokenizer(self.tokenizer, params, request.reasoning, request.splits_reasoning)
            detector = RepetitionDetector(loops, params.min_tokens) if loops.max_pattern_size else None
            for token in choice.output_ids:  # its text has been delivered already
                detokenizer.push(token)
                if detector:
                    detector.push(token)
            detokenizer.take_reasoning()
            state = _SequenceState(request, choice.index, deliver, fetch, detokenizer, detector)
            sequences[next(self._seq_ids)] = state
        message = pickle.dumps(Submit(request.without_files(), tuple(sequences)))  # not under the lock that tokens need
        with self._lock:
            self.check_health()
            if request.id in self._requests:
                raise RequestError(f"A request with the id {request.id!r} is running already.")
            self._sequences |= sequences  # first, since the reader looks up a file request or a failure with no lock
            self._requests[request.id] = set(sequences)
            self._supervisor.send(message)

    def provide(self, key: bytes, source: PixelSource) -> None:
        """Gives the core a file that it asked for."""
        self._supervisor.send(MediaFile(key, source))

    def abort(self, request_id: str) -> None:
        """Frees the request's pages. An id that is unknown, or has finished, is ignored."""
        with self._lock:
            if seq_ids := self._requests.pop(request_id, None):
                for seq_id in seq_ids:
                    del self._sequences[seq_id]
                self._supervisor.send(Abort(tuple(seq_ids)))

    async def generate(self, request: Request) -> AsyncGenerator[list[Update]]:
        """Yields the output since the last yield, as one update for each choice. Closing it aborts the request."""
        loop = asyncio.get_running_loop()
        unread = UnreadUpdates()

        def deliver(item: Update | Failure) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(unread.add, item)

        self.submit(request, deliver)
        unfinished = len(request.choices)
        try:
            while unfinished:
                updates = await unread.read()
                unfinished -= sum(update.finish_reason is not None for update in updates)
                yield updates
        finally:
            if unfinished:
                self.abort(request.id)

    def check_health(self) -> None:
        if self._death:
            raise EngineDeadError(self._death)

    def close(self) -> None:
        self._die("The engine was closed.")

    def _fitted(self, request: Request) -> Request:
        """Cuts max_tokens to this engine's context, which a sender may not know, and refuses what cannot run."""
        ids, params = request.prompt.token_ids, request.params
        if not ids or min(ids) < 0 or max(ids) >= self.checkpoint.config.vocab_size:
            raise RequestError("The prompt must consist of at least one token, all in the vocabulary.", "prompt")
        if adapter := request.prompt.adapter:
            check_adapter(adapter.name, adapter.rank, self.settings)
        if pooling := self.checkpoint.config.pooling:
            if params.max_tokens != 0:
                raise RequestError(f"This model is {pooling.role}, and generates no text.", "model")
            if len(ids) > self.info.max_model_len:
                raise too_long(self.info.max_model_len, f"{len(ids)} tokens", "input")
            return request
        room = room_for_answer(self.info.max_model_len, len(ids))
        if params.min_tokens > room:
            raise RequestError(f"min_tokens must be at most {room}, the context that the prompt leaves.", "min_tokens")
        new_tokens = min(params.max_tokens or 0, room)
        if not request.choices or any(len(choice.output_ids) >= new_tokens for choice in request.choices):
            raise RequestError("The request has nothing left to generate.", "max_tokens")
        if new_tokens == params.max_tokens:
            return request
        return dataclasses.replace(request, params=dataclasses.replace(params, max_tokens=new_tokens))

    def _read(self) -> None:
        try:
            while True:
                message = self._supervisor.receive()
                if isinstance(message, StepOutput):
                    self._on_tokens(message)
                elif isinstance(message, Failed):
                    self._on_failure(message)
                elif isinstance(message, FileRequest):
                    self._on_file_request(message)
                else:
                    self.stats = message
        except Exception as error:
            if not self._death:
                logger.error("The engine has stopped: %s", error, exc_info=not isinstance(error, EngineDeadError))
            self._die(str(error) or type(error).__name__)

    def _on_tokens(self, step: StepOutput) -> None:
        ready = []
        with self._lock:
            for index, seq_id in enumerate(step.seq_ids):
                if sequence := self._sequences.get(seq_id):  # otherwise it was aborted while this step ran
                    ready.append((sequence.deliver, self._update(sequence, step, index)))
            for seq_id, values, report in step.pooled:
                if sequence := self._sequences.get(seq_id):
                    update = Update(sequence.index, [], finish_reason="stop", report=report, pooled=values)
                    ready.append((sequence.deliver, update))
                    self._forget(seq_id)
        for deliver, update in ready:
            _call(deliver, update)

    def _update(self, sequence: _SequenceState, step: StepOutput, index: int) -> Update:
        seq_id, token = step.seq_ids[index], step.token_ids[index]
        params, detokenizer = sequence.request.params, sequence.detokenizer
        update = Update(sequence.index, [token])
        update.accepted_drafts = int(index in step.accepted_drafts)
        update.rejected_drafts = step.rejected_drafts.get(index, 0)
        if index in step.logprobs:
            update.logprobs = [step.logprobs[index]]
        if index in step.reports:
            update.report = sequence.report = step.reports[index]
            update.prompt_logprobs = step.prompt_logprobs.get(index)
            sequence.first_token_at = time.perf_counter()
        by_end_token = step.ended.get(index)
        asked_for = bool(by_end_token) and token in (params.stop_token_ids or ())
        in_reasoning = detokenizer.in_reasoning
        if not by_end_token or (asked_for and params.include_stop_str_in_output):
            update.text = detokenizer.push(token)
        looping = sequence.detector is not None and sequence.detector.push(token)
        if ended := looping or by_end_token is not None or detokenizer.stopped_by is not None:
            update.text += detokenizer.flush()
        if in_reasoning:
            update.reasoning, update.reasoning_tokens = detokenizer.take_reasoning(), 1
        if not ended:
            return update
        if detokenizer.stopped_by is not None:
            update.finish_reason, update.stop_reason = "stop", detokenizer.stopped_by
            self._supervisor.send(Abort((seq_id,)))
        elif by_end_token is None:
            update.finish_reason, update.stop_reason = "repetition", "repetition_detected"  # vLLM's words
            self._supervisor.send(Abort((seq_id,)))
        else:
            update.finish_reason = "stop" if by_end_token else "length"
            update.stop_reason = token if asked_for else None
        timings = dataclasses.replace(sequence.report.timings, generation=time.perf_counter() - sequence.first_token_at)
        update.report = dataclasses.replace(sequence.report, timings=timings)
        self._forget(seq_id)
        return update

    def _forget(self, seq_id: int) -> None:
        request_id = self._sequences.pop(seq_id).request.id
        self._requests[request_id].remove(seq_id)
        if not self._requests[request_id]:
            del self._requests[request_id]

    def _on_file_request(self, asked: FileRequest) -> None:
        if sequence := self._sequences.get(asked.seq_id):  # otherwise the core will hear of its end, and ask another
            if source := sequence.request.file(asked.key):
                self.provide(asked.key, source)
            elif sequence.fetch:
                sequence.fetch(asked.key)
            else:
                self._on_failure(Failed(asked.seq_id, RequestError("The request lacks the file of one of its media.")))

    def _on_failure(self, failed: Failed) -> None:
        if sequence := self._sequences.get(failed.seq_id):
            self.abort(sequence.request.id)
            _call(sequence.deliver, failed.error)

    def _die(self, cause: str) -> None:
        with self._lock:
            self._death = self._death or cause
            orphans = {sequence.request.id: sequence.deliver for sequence in self._sequences.values()}
            self._sequences, self._requests = {}, {}
        for deliver in orphans.values():
            _call(deliver, EngineDeadError(self._death))
        self._supervisor.stop()


def _call(deliver: Deliver, item: Update | Failure) -> None:
    """One consumer's fault must not stop the thread that serves them all."""
    try:
        deliver(item)
    except Exception:
        logger.exception("A request's consumer failed")
