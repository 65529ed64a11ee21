"""The sequences that the core has been given, from their arrival until they end, fail or are aborted."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from vl_engine.core.mask_scheduler import MaskScheduler
from vl_engine.core.sequence_factory import SequenceFactory, set_grammar
from vl_engine.errors import EngineError, RequestError
from vl_engine.protocol.messages import Failed
from vl_engine.protocol.request import Failure
from vl_engine.scheduler.planner import StepPlanner
from vl_engine.scheduler.sequence import Sequence, Status

logger = logging.getLogger(__name__)


class SequenceTable:
    """Only the loop's thread calls it. `later(handle, *arguments)` has that thread make a call."""

    def __init__(
        self,
        factory: SequenceFactory,
        planner: StepPlanner,
        masks: MaskScheduler,
        send: Callable[[Failed], None],
        later: Callable[..., None],
    ) -> None:
        self._factory, self._planner, self._masks, self._send, self._later = factory, planner, masks, send, later
        self.by_id: dict[int, Sequence] = {}
        self._compiling: dict[Sequence, Future] = {}

    def add(self, choices: list[Sequence]) -> None:
        self._masks.add(choices)
        for sequence in choices:
            self.by_id[sequence.seq_id] = sequence
            if matcher := self._factory.start_matcher(sequence):
                self._compiling[sequence], sequence.status = matcher, Status.WAITING_FOR_GRAMMAR
                matcher.add_done_callback(partial(self._later, self._compiled, sequence))
            else:
                self._planner.add(sequence)

    def abort(self, seq_ids: tuple[int, ...]) -> None:
        for seq_id in seq_ids:
            if sequence := self.by_id.get(seq_id):
                self.end(sequence)

    def end(self, sequence: Sequence, trusted: bool = True) -> None:
        """What an untrusted sequence computed does not stay in the caches."""
        del self.by_id[sequence.seq_id]
        self._masks.remove(sequence)
        if sequence.status is Status.WAITING_FOR_GRAMMAR:
            self._compiling.pop(sequence).cancel()
        else:
            self._planner.remove(sequence, trusted)
        sequence.status = Status.FINISHED

    def fail(self, sequence: Sequence, error: Failure, trusted: bool = True) -> None:
        if not sequence.done:
            self.end(sequence, trusted)
            self._send(Failed(sequence.seq_id, error))

    def fail_all(self, failures: Iterable[tuple[Sequence, Failure]]) -> None:
        for sequence, error in failures:
            self.fail(sequence, error)

    def _compiled(self, sequence: Sequence, result: Future) -> None:
        if sequence.done:
            return
        if error := failure_of(result, "The grammar could not be compiled."):
            self.fail(sequence, error)
        else:
            del self._compiling[sequence]
            set_grammar(sequence, result.result())
            self._planner.add(sequence)


def failure_of(result: Future, message: str) -> Failure | None:
    """A background job's error, in a form that is fit to show to the user."""
    error = result.exception()
    if error is None or isinstance(error, RequestError):
        return error
    logger.error(message, exc_info=error)
    return EngineError(message)
