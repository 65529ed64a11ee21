"""The engine's `Proposer`: it keeps a drafter for each sequence, and the earlier answers that they share."""

import math
import time
from collections.abc import Callable, Set

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.config.speculative import SpeculativeConfig
from vl_engine.protocol.text_layer import BLOCK_END, MAX_CHARACTERS
from vl_engine.scheduler.drafts.acceptance import (
    BETWEEN_BLOCKS_PRIORS,
    PREDICTION_PRIORS,
    TEXT_PRIORS,
    WITHIN_BLOCK_PRIORS,
    Acceptance,
    PredictionAcceptance,
)
from vl_engine.scheduler.drafts.drafter import Draft, Drafter
from vl_engine.scheduler.drafts.earlier_answers import AnswerIndex
from vl_engine.scheduler.drafts.matching import OPENING, pack_tokens
from vl_engine.scheduler.drafts.policy import break_even, draft_lengths
from vl_engine.scheduler.drafts.proposer import StepCost
from vl_engine.scheduler.drafts.sources import EarlierAnswer, OwnTokens, PredictedText, Source
from vl_engine.scheduler.drafts.text_layer import TextLayer
from vl_engine.scheduler.sequence import Sequence

_FULL_LOAD = 0.9  # the chance to break even. Above it not even certain drafts gain much, so none is looked for
# After a search that finds nothing worth checking, the next waits until searches take a small share of the time.
_SEARCH_S, _SEARCH_SHARE = 5e-5, 0.03  # of the host, for each sequence
_DRAFTING_S = 0.05  # of CPU time in one step, which every stream waits for. Sequences not reached by then get no draft


class Speculator:
    def __init__(
        self,
        settings: EngineSettings,
        eos_ids: Set[int],
        max_logits: int,
        tokenizer: Callable[[], Tokenizer],
        vocab_size: int,
    ) -> None:
        """`tokenizer` is called only for a prompt that has a text layer."""
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._config = config = SpeculativeConfig(**settings.speculative_config)
        self._eos_ids, self._max_logits = eos_ids, max_logits
        self._drafters: dict[Sequence, Drafter] = {}
        self._rested_s = math.inf  # since the last search, if that found nothing
        self._own_rates, self._earlier_rates = list(TEXT_PRIORS), list(TEXT_PRIORS)
        self._prediction_rates = list(PREDICTION_PRIORS)
        self._page_rates = list(WITHIN_BLOCK_PRIORS), list(BETWEEN_BLOCKS_PRIORS)
        # Whoever turns prefix caching off wants no request's speed to depend on what another held.
        shares = config.method == "suffix" and settings.enable_prefix_caching
        kept = config.suffix_decoding_max_cached_requests
        self._answers = AnswerIndex(kept) if shares and kept else None

    def propose(self, running: list[Sequence], cost: StepCost) -> dict[Sequence, list[int]]:
        return self._plan(running, cost, unknown=0)

    def worth_waiting(self, running: list[Sequence], cost: StepCost) -> bool:
        # The device would wait before the step with drafts, and after it.
        return bool(self._plan(running, cost._replace(wait_s=2 * cost.wait_s), unknown=1))

    def end(self, sequence: Sequence, trusted: bool) -> None:
        self._drafters.pop(sequence, None)
        if self._answers and trusted and len(sequence.tokens) > sequence.prompt_len + 1:
            self._answers.add(sequence.root_hash, pack_tokens(sequence.tokens[max(sequence.prompt_len - OPENING, 0) :]))

    def _plan(self, running: list[Sequence], cost: StepCost, unknown: int) -> dict[Sequence, list[int]]:
        """The drafts that pay. Their first `unknown` tokens stand for those still on the device, and gain nothing."""
        config, decoding = self._config, [sequence for sequence in running if sequence.decoding]
        self._rested_s += cost.seconds(len(decoding))
        if not decoding or len(decoding) * _SEARCH_S > _SEARCH_SHARE * self._rested_s:
            return {}
        least_chance = break_even(len(decoding), cost)
        if least_chance > _FULL_LOAD or len(running) > (config.disable_by_batch_size or len(running)):
            return {}
        least_chance = max(least_chance, config.suffix_decoding_min_token_prob)
        most, deadline = unknown + config.num_speculative_tokens, time.thread_time() + _DRAFTING_S
        drafts = [
            self._drafter(each).draft(most, least_chance) if time.thread_time() < deadline else Draft([], [])
            for each in decoding
        ]
        lengths = draft_lengths([each.chances[unknown:] for each in drafts], cost, self._max_logits - len(running))
        self._rested_s = math.inf if any(lengths) else 0.0
        chosen = zip(decoding, drafts, lengths, strict=True)
        return {sequence: draft.token_ids[unknown : unknown + length] for sequence, draft, length in chosen if length}

    def _drafter(self, sequence: Sequence) -> Drafter:
        if sequence not in self._drafters:
            self._drafters[sequence] = Drafter(sequence, self._sources(sequence), self._eos_ids)
        return self._drafters[sequence]

    def _sources(self, sequence: Sequence) -> list[Source]:
        sources: list[Source] = [OwnTokens(Acceptance(self._own_rates), self._config)]
        if self._answers:
            acceptance = Acceptance(self._earlier_rates)
            sources.append(EarlierAnswer(acceptance, self._config, self._answers, sequence.root_hash))
        if sequence.prediction:
            opening = sequence.tokens[max(sequence.prompt_len - OPENING, 0) : sequence.prompt_len]
            text = pack_tokens([*opening, *sequence.prediction])
            sources.append(PredictedText(PredictionAcceptance(self._prediction_rates), text))
        if pages := [span.media.text_layer for span in sequence.spans if span.media.text_layer and not span.first_row]:
            text = BLOCK_END.join(pages)[-MAX_CHARACTERS:]
            sources.append(TextLayer(text, self._tokenizer(), self._vocab_size, *map(Acceptance, self._page_rates)))
        return sources
