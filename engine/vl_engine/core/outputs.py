"""Appends a step's sampled tokens to their sequences, ends those that are finished, and builds the step's message."""

import itertools
import time
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from vl_engine.core.sequence_table import SequenceTable
from vl_engine.errors import EngineError, RequestError
from vl_engine.protocol.logprobs import PromptLogprobs
from vl_engine.protocol.messages import Pooled, StepOutput
from vl_engine.protocol.request import Report, Timings
from vl_engine.protocol.stats import Counters
from vl_engine.scheduler.scheduler import ScheduledBatch, Scheduler
from vl_engine.scheduler.sequence import Sequence, Status
from vl_engine.worker.sampling.logprobs import pack_records
from vl_engine.worker.sampling.sampler import SamplerOutput
from vl_engine.worker.worker import StepResult

_NOT_FINITE = "The model's logits are not finite. If its dtype is float16, serve it in bfloat16."


class OutputProcessor:
    def __init__(self, scheduler: Scheduler, sequences: SequenceTable, counters: Counters) -> None:
        self._scheduler, self._counters, self._end, self._fail = scheduler, counters, sequences.end, sequences.fail

    def process(self, batch: ScheduledBatch, result: StepResult) -> StepOutput | None:
        if result.decoded and result.prompt_logprobs:  # first, since a sequence's go with its first token
            self._add_prompt_logprobs(batch, result.prompt_logprobs)
        if result.pooled is not None:
            return self._add_pooled(batch, result.pooled.numpy())
        return self._add_tokens(batch, result.sampled) if result.sampled else None

    def _add_pooled(self, batch: ScheduledBatch, rows: np.ndarray) -> StepOutput:
        output = StepOutput()
        for sequence, row in zip(batch.sampled, rows, strict=True):
            if not np.isfinite(row).all():
                self._fail(sequence, EngineError(_NOT_FINITE), trusted=False)
            elif not sequence.done:
                output.pooled.append(Pooled(sequence.seq_id, row.tobytes(), self._report(sequence)))
                self._end(sequence)
        return output

    def _add_tokens(self, batch: ScheduledBatch, sampler_output: SamplerOutput) -> StepOutput:
        tokens, finite, logprobs = sampler_output.read()
        for index, error in sampler_output.grammar_errors.items():
            self._fail(batch.sampled[index], error)
        output, finished = StepOutput(), Status.FINISHED
        kept = [(row, sequence) for row, sequence in enumerate(batch.sampled) if row not in sampler_output.unmasked]
        accepted: set[int] = set()
        rejected: dict[int, int] = {}
        if batch.drafts:
            kept, accepted, rejected = self._check_drafts(batch, tokens, sampler_output)
        for row, sequence in kept:
            if sequence.status is finished:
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
            if not sequence.prefill.reported:
                output.reports[len(output.seq_ids)] = self._report(sequence)
                if sequence.scores:
                    records, sequence.scores = bytes(sequence.scores.records), None
                    alternatives = sequence.params.prompt_logprobs or 0
                    output.prompt_logprobs[len(output.seq_ids)] = PromptLogprobs(alternatives, records)
            if stopped or len(sequence.tokens) >= sequence.max_len:
                output.ended[len(output.seq_ids)] = stopped
                self._end(sequence)
            output.seq_ids.append(sequence.seq_id)
            output.token_ids.append(token)
        self._counters.output_tokens += len(output.seq_ids)
        return output

    def _add_prompt_logprobs(self, batch: ScheduledBatch, blocks: Iterable[list[Tensor]]) -> None:
        rest = np.concatenate([pack_records(block) for block in blocks])
        for chunk in batch.chunks:
            sequence, records, rest = chunk.sequence, rest[: len(chunk.scored)], rest[len(chunk.scored) :]
            if not chunk.scored or sequence.done or sequence.scores is None:
                continue
            if np.isnan(records[:, 0].view(np.float32)).any():
                self._fail(sequence, EngineError(_NOT_FINITE), trusted=False)
                continue
            # After a preemption, a chunk may repeat tokens of a step that had not been read when it was planned.
            records = records[sequence.scores.count - chunk.scored.start :]
            sequence.scores.records += records[:, : 2 + 2 * (sequence.params.prompt_logprobs or 0)].tobytes()
            sequence.scores.count += len(records)

    def _check_drafts(
        self, batch: ScheduledBatch, tokens: list[int], sampler_output: SamplerOutput
    ) -> tuple[list[tuple[int, Sequence]], set[int], dict[int, int]]:
        """Each sequence keeps its first row of logits, and the row after each token of its draft until one is wrong.

        Returns those rows, the ones whose token was guessed, and at each wrong guess the draft tokens lost with it.
        """
        kept: list[tuple[int, Sequence]] = []
        accepted: set[int] = set()
        rejected, first = {}, 0
        for index, sequence in enumerate(batch.sampled):
            draft, right = batch.drafts.get(index, ()), 0
            if index in sampler_output.unmasked:
                first += len(draft) + 1
                continue
            allowed = min(sampler_output.draft_limits.get(index, len(draft)), len(draft))
            while right < allowed and draft[right] == tokens[first + right]:
                right += 1
            if draft:
                self._scheduler.reject_drafts(sequence, len(draft) - right)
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
        prefill = sequence.prefill
        made, prefill.encoded, prefill.reported = prefill.encoded, [], True
        timings = Timings(
            preprocess=max((entry.load_s for entry in made), default=0.0),  # they are decoded side by side
            encoder=sum(entry.encode_s for entry in made),
            prefill=prefill.seconds,
        )
        elapsed = time.perf_counter() - sequence.arrival
        timings.queue = max(elapsed - timings.preprocess - timings.encoder - timings.prefill, 0.0)
        keys = {entry.key for entry in made}
        cached = tuple(span.media.key not in keys for span in sequence.spans if not span.first_row)
        self._counters.prompt_tokens += sequence.prompt_len
        self._counters.cached_prompt_tokens += prefill.cached_tokens
        self._counters.media += len(cached)
        self._counters.cached_media += sum(cached)
        return Report(prefill.cached_tokens, cached, timings)
