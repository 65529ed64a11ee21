"""Appends a step's sampled tokens to their sequences, ends those that are finished, and builds the step's message."""

import itertools
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np
from torch import Tensor

from vl_engine.errors import EngineError, RequestError
from vl_engine.protocol.logprobs import PromptLogprobs
from vl_engine.protocol.messages import StepOutput
from vl_engine.protocol.request import Failure, Report, Timings
from vl_engine.protocol.stats import Counters
from vl_engine.scheduler.scheduler import ScheduledStep, Scheduler
from vl_engine.scheduler.sequence import Sequence
from vl_engine.worker.sampling.logprobs import pack_records
from vl_engine.worker.sampling.sampler import SamplerOutput

_NOT_FINITE = "The model's logits are not finite. If its dtype is float16, serve it in bfloat16."


class FailSequence(Protocol):
    def __call__(self, sequence: Sequence, error: Failure, trusted: bool = True) -> None: ...


class SchedulerOutputProcessor:
    def __init__(
        self, scheduler: Scheduler, counters: Counters, end: Callable[[Sequence], None], fail: FailSequence
    ) -> None:
        self._scheduler, self._counters, self._end, self._fail = scheduler, counters, end, fail

    def process(self, step: ScheduledStep, sampler_output: SamplerOutput) -> StepOutput:
        tokens, finite, logprobs = sampler_output.read()
        for index, error in sampler_output.grammar_errors.items():
            if not step.sampled[index].done:
                self._fail(step.sampled[index], error)
        output = StepOutput()
        kept = [(row, sequence) for row, sequence in enumerate(step.sampled) if row not in sampler_output.unmasked]
        accepted: set[int] = set()
        rejected: dict[int, int] = {}
        if step.drafts:
            kept, accepted, rejected = self._check_drafts(step, tokens, sampler_output)
        for row, sequence in kept:
            if sequence.done:
                continue
            if not finite[row]:
                self._fail(sequence, EngineError(_NOT_FINITE), trusted=False)
                continue
            token = tokens[row]
            stopped = token in sequence.end_ids
            if sequence.matcher and not stopped:
                try:
                    sequence.matcher.accept(token)
                except RequestError as error:
                    self._fail(sequence, error)
                    continue
            sequence.tokens.append(token)
            if row in logprobs:
                output.logprobs[len(output.seq_ids)] = logprobs[row]
            if row in accepted:
                output.accepted_drafts.add(len(output.seq_ids))
            elif row in rejected:
                output.rejected_drafts[len(output.seq_ids)] = rejected[row]
            if not sequence.reported:
                output.reports[len(output.seq_ids)] = self._report(sequence)
                if sequence.prompt_logprobs is not None:
                    records, sequence.prompt_logprobs = bytes(sequence.prompt_logprobs), None
                    alternatives = sequence.params.prompt_logprobs or 0
                    output.prompt_logprobs[len(output.seq_ids)] = PromptLogprobs(alternatives, records)
            if stopped or len(sequence.tokens) >= sequence.max_len:
                output.ended[len(output.seq_ids)] = stopped
                self._end(sequence)
            output.seq_ids.append(sequence.seq_id)
            output.token_ids.append(token)
        self._counters.output_tokens += len(output.seq_ids)
        return output

    def add_prompt_logprobs(self, step: ScheduledStep, blocks: list[list[Tensor]]) -> None:
        """Call it before `process`, which sends a sequence's with its first token."""
        rest = np.concatenate([pack_records(block) for block in blocks])
        for chunk in step.chunks:
            sequence, records, rest = chunk.sequence, rest[: len(chunk.scored)], rest[len(chunk.scored) :]
            if not chunk.scored or sequence.done or sequence.prompt_logprobs is None:
                continue
            if np.isnan(records[:, 0].view(np.float32)).any():
                self._fail(sequence, EngineError(_NOT_FINITE), trusted=False)
                continue
            # After a preemption, a chunk may repeat tokens of a step that had not been read when it was planned.
            records = records[sequence.scored - chunk.scored.start :]
            sequence.prompt_logprobs += records[:, : 2 + 2 * (sequence.params.prompt_logprobs or 0)].tobytes()
            sequence.scored += len(records)

    def _check_drafts(
        self, step: ScheduledStep, tokens: list[int], sampler_output: SamplerOutput
    ) -> tuple[list[tuple[int, Sequence]], set[int], dict[int, int]]:
        """Each sequence keeps its first row of logits, and the row after each token of its draft until one is wrong.

        Returns those rows, the ones whose token was guessed, and at each wrong guess the draft tokens lost with it.
        """
        kept: list[tuple[int, Sequence]] = []
        accepted: set[int] = set()
        rejected, first = {}, 0
        for index, sequence in enumerate(step.sampled):
            draft, right = step.drafts.get(index, ()), 0
            if index in sampler_output.unmasked:
                first += len(draft) + 1
                continue
            allowed = min(sampler_output.draft_limits.get(index, len(draft)), len(draft))
            while right < allowed and draft[right] == tokens[first + right]:
                right += 1
            if draft:
                self._scheduler.accept_drafts(sequence, right)
                self._count_draft(len(draft), right)
                accepted.update(range(first, first + right))
            if right < len(draft):
                rejected[first + right] = len(draft) - right
            kept += [(row, sequence) for row in range(first, first + right + 1)]
            first += len(draft) + 1
        return kept, accepted, rejected

    def _count_draft(self, tokens: int, right: int) -> None:
        counters = self._counters
        counters.drafts += 1
        counters.draft_tokens += tokens
        counters.accepted_draft_tokens += right
        positions = itertools.zip_longest(counters.accepted_by_position, [1] * right, fillvalue=0)
        counters.accepted_by_position = tuple(map(sum, positions))

    def _report(self, sequence: Sequence) -> Report:
        made, sequence.encoded, sequence.reported = sequence.encoded, [], True
        timings = Timings(
            preprocess=max((entry.load_s for entry in made), default=0.0),  # they are decoded side by side
            encoder=sum(entry.encode_s for entry in made),
            prefill=sequence.prefill_s,
        )
        elapsed = time.perf_counter() - sequence.arrival
        timings.queue = max(elapsed - timings.preprocess - timings.encoder - timings.prefill, 0.0)
        keys = {entry.key for entry in made}
        cached = tuple(span.media.key not in keys for span in sequence.spans if not span.first_row)
        self._counters.prompt_tokens += sequence.prompt_len
        self._counters.cached_prompt_tokens += sequence.cached_tokens
        self._counters.media += len(cached)
        self._counters.cached_media += sum(cached)
        return Report(sequence.cached_tokens, cached, timings)
