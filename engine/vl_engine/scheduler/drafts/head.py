"""Drafts from the checkpoint's MTP head: how many tokens it should guess, and which step checks them.

The head runs at the end of a step and leaves its guesses on the device. So the next step can be planned with them
before the host has read them, and the device does not wait.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from operator import mul

import numpy as np

from vl_engine.config.settings import EngineSettings
from vl_engine.config.speculative import SpeculativeConfig
from vl_engine.models.config import ModelConfig
from vl_engine.planning.floors import prefill_flops
from vl_engine.protocol.prefix import PAGE_SIZE
from vl_engine.protocol.step import MAX_HEAD_TOKENS, ON_DEVICE, HeadInputs, StepInputs
from vl_engine.scheduler.drafts.proposer import StepCost
from vl_engine.scheduler.scheduler import ScheduledBatch
from vl_engine.scheduler.sequence import Sequence

_USUAL_TOKENS = 3
_PRIOR, _PACE = 0.8, 0.02  # of the chance that a guess is right if those before it are
_PROBE_PERIOD = 64  # steps. One of them trusts the prior, so that a head that has been dropped can come back


class HeadDrafts:
    def __init__(self, model: ModelConfig, settings: EngineSettings, max_logits: int) -> None:
        config = SpeculativeConfig(**settings.speculative_config)
        asked = config.method == "mtp" and "num_speculative_tokens" in settings.speculative_config
        self.most = min(config.num_speculative_tokens, MAX_HEAD_TOKENS if asked else _USUAL_TOKENS)
        self.length = 0  # the guesses for each sequence in the latest step
        self._max_logits, self._max_seqs = max_logits, config.disable_by_batch_size or max_logits
        # A guess reads one layer and the output head, where a step reads all the layers and that head.
        layers, output = prefill_flops(model, 1) / 2, model.vocab_size * model.width
        self._step_share = (layers / model.layers + output) / (layers + output)
        self._rates, self._steps = [_PRIOR] * self.most, 0
        self._guesses: dict[Sequence, tuple[int, list[int]]] = {}  # the latest that were read, and where they begin

    @property
    def expected_tokens(self) -> float:
        """That a draft of the latest length gains."""
        return sum(accumulate(self._rates[: self.length], mul))

    def propose(self, running: list[Sequence], others: Mapping[Sequence, list[int]]) -> dict[Sequence, list[int]]:
        """Another source's draft takes the place of the head's if it agrees with all of that, and goes on."""
        drafts = {}
        for sequence in running:
            if not sequence.decoding:
                continue
            if len(sequence.tokens) <= sequence.computed:
                drafts[sequence] = [ON_DEVICE] * self.length
                continue
            start, guesses = self._guesses.get(sequence, (0, []))
            own, other = guesses if start == len(sequence.tokens) else [], others.get(sequence, [])
            drafts[sequence] = other if other[: len(own)] == own else own
        return drafts

    def choose_length(self, sequences: int, cost: StepCost) -> int:
        """The number of guesses that gives the most expected tokens a second. It is 0 under full load."""
        self._steps += 1
        most = min(self.most, self._max_logits // sequences - 1) if 0 < sequences <= self._max_seqs else 0
        rates = self._rates if self._steps % _PROBE_PERIOD else [max(rate, _PRIOR) for rate in self._rates]
        tokens = list(accumulate(accumulate(rates[:most], mul), initial=1.0))
        guess_s = self._step_share * cost.seconds(sequences)
        self.length = max(range(most + 1), key=lambda n: tokens[n] / (cost.seconds(sequences * (1 + n)) + n * guess_s))
        return self.length

    def with_inputs(self, batch: ScheduledBatch, inputs: StepInputs) -> StepInputs:
        lagging, next_ids = [], np.empty(len(inputs.kv_slots), np.int64)
        for index, sequence in enumerate(batch.decodes):
            drafted = len(batch.drafts.get(index, ()))
            lagging += [sequence.computed - drafted > len(sequence.tokens) + 1] * (1 + drafted)
        for chunk, first in zip(batch.chunks, inputs.query_starts[inputs.num_decodes :].tolist(), strict=False):
            known = chunk.sequence.tokens[chunk.start + 1 : chunk.end + 1]
            next_ids[first : first + len(known)] = known
        next_ids[inputs.logits_indices] = -1 - np.arange(len(inputs.logits_indices))
        capacities = np.array([len(sequence.pages) * PAGE_SIZE for sequence in batch.sampled], np.int64)
        return replace(inputs, head=HeadInputs(np.array(lagging, bool), next_ids, capacities, self.length))

    def read(self, sampled: list[Sequence], guesses: list[list[int]]) -> None:
        """Takes a step's guesses, once its tokens have been appended."""
        for sequence, new in zip(sampled, guesses, strict=True):
            start, old = self._guesses.pop(sequence, (0, []))
            for depth, (guess, token) in enumerate(zip(old, sequence.tokens[start : start + len(old)], strict=False)):
                self._rates[depth] += _PACE * ((guess == token) - self._rates[depth])
                if guess != token:
                    break
            if sequence.decoding:
                self._guesses[sequence] = len(sequence.tokens), new

    def fill_in(self, batch: ScheduledBatch) -> None:
        """Replaces a batch's `ON_DEVICE` drafts, once the step before it has been read."""
        for index, draft in batch.drafts.items():
            if draft[0] == ON_DEVICE:
                _, guesses = self._guesses.get(batch.decodes[index], (0, [0] * len(draft)))  # it may have ended
                batch.drafts[index] = guesses[: len(draft)]

    def end(self, sequence: Sequence) -> None:
        self._guesses.pop(sequence, None)
