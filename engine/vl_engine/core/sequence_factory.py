"""Makes the sequences of a request that has just arrived."""

import dataclasses
import time
from concurrent.futures import Future
from functools import cached_property

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.protocol.messages import Submit
from vl_engine.protocol.prefix import branch_lengths, checkpoint_lengths, page_hashes, root_hash
from vl_engine.protocol.request import Choice, Request
from vl_engine.scheduler.sequence import PromptScores, Sequence
from vl_engine.structured.after_reasoning import AfterReasoning, resume
from vl_engine.structured.constraint import Constraint
from vl_engine.structured.grammar import GrammarCompiler, Matcher
from vl_engine.structured.reasoning import ReasoningRules
from vl_engine.structured.token_filter import TokenFilter, TokenRules


class SequenceFactory:
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        self._checkpoint, self._settings = checkpoint, settings
        self.grammar_timeout_s = settings.grammar_timeout_s

    def sequences(self, submit: Submit) -> list[Sequence]:
        request, arrival = submit.request, time.perf_counter()
        prompt, params = request.prompt, request.params
        if not self._settings.enable_prefix_caching:  # a request's own choices still share its prefill
            prompt = dataclasses.replace(prompt, salt=b"seq_id %d" % submit.seq_ids[0], shared_tokens=0)
        positions, offset = self._checkpoint.family.positions(prompt)
        hashes = page_hashes(prompt)
        checkpoints = checkpoint_lengths(prompt) if self._checkpoint.config.recurrent_layers else ()
        end_ids = frozenset(params.stop_token_ids or ())
        # A grammar that is complete allows nothing else, so its end token always ends the answer.
        if params.structured_outputs or not params.ignore_eos:
            end_ids |= self._checkpoint.eos_token_ids
        assert params.max_tokens is not None, "the parameters have been resolved"
        rules = None
        if params.allowed_token_ids or request.bad_word_ids or params.no_repeat_ngram_size:
            vocab_size = self._checkpoint.config.vocab_size
            rules = TokenRules(vocab_size, params.allowed_token_ids, request.bad_word_ids, params.no_repeat_ngram_size)
        reasoning = self._reasoning_rules(request, constrained=bool(rules or params.structured_outputs))
        # A tokenizer may have more tokens than its model has embeddings.
        prediction = tuple(filter(self._checkpoint.config.vocab_size.__gt__, request.prediction_ids))
        # Choice 0 delivers the prompt's logprobs with its first token, so a resumed one owes them no longer.
        scoring = params.prompt_logprobs is not None
        return [
            Sequence(
                seq_id=seq_id,
                params=params,
                seed=choice.seed,
                tokens=[*prompt.token_ids, *choice.output_ids],
                prompt_len=len(prompt.token_ids),
                max_len=len(prompt.token_ids) + params.max_tokens,
                spans=prompt.spans,
                positions=positions,
                position_offset=offset,
                root_hash=root_hash(prompt.page_salt),
                adapter=prompt.adapter,
                page_hashes=hashes.copy(),
                end_ids=end_ids,
                arrival=arrival,
                scheduling=request.scheduling,
                matcher=_constraint(choice, rules, reasoning),
                prediction=prediction,
                checkpoint_lengths=checkpoints,
                branch_lengths=branch_lengths(prompt),
                scores=PromptScores() if scoring and not choice.index and not choice.output_ids else None,
            )
            for seq_id, choice in zip(submit.seq_ids, request.choices, strict=True)
        ]

    def start_matcher(self, sequence: Sequence) -> Future[Matcher] | None:
        """Starts to compile the sequence's grammar, if it has one. Give the result to `set_grammar`."""
        if (constraint := sequence.params.structured_outputs) is None:
            return None
        output_ids = sequence.tokens[sequence.prompt_len :]
        if isinstance(sequence.matcher, AfterReasoning):
            return self._compiler.submit(constraint, resume(sequence.matcher.rules, output_ids)[1])
        return self._compiler.submit(constraint, output_ids)

    @property
    def tokenizer(self) -> Tokenizer:
        """It is loaded on first use."""
        return self._compiler.tokenizer

    def prepare_for_grammars(self) -> None:
        """Does now what the first grammar would otherwise pause every stream for."""
        self._compiler.vocabulary()

    def _reasoning_rules(self, request: Request, constrained: bool) -> ReasoningRules | None:
        """None if the reasoning needs no mask: no budget ends it, and nothing waits for its end."""
        budget = None if request.params.thinking_token_budget == -1 else request.params.thinking_token_budget
        if not request.reasoning or (budget is None and not constrained):
            return None
        return ReasoningRules(self._compiler.tokenizer, self._checkpoint.eos_token_ids, budget, constrained)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._checkpoint, self._settings)


def set_grammar(sequence: Sequence, grammar: Matcher) -> None:
    """Constraints wrap in this order: reasoning, token filter, grammar."""
    if isinstance(sequence.matcher, AfterReasoning):
        sequence.matcher.answer = _around(sequence.matcher.answer, grammar)
    else:
        sequence.matcher = _around(sequence.matcher, grammar)


def _around(token_filter: Constraint | None, grammar: Matcher) -> Constraint:
    if not isinstance(token_filter, TokenFilter):
        return grammar
    token_filter.grammar = grammar
    return token_filter


def _constraint(choice: Choice, rules: TokenRules | None, reasoning: ReasoningRules | None) -> Constraint | None:
    """All but the grammar, in the state that the choice's delivered tokens have left."""
    if reasoning is None:
        return TokenFilter(rules, choice.output_ids) if rules else None
    state, answer_ids = resume(reasoning, choice.output_ids)
    return AfterReasoning(reasoning, state, TokenFilter(rules, answer_ids) if rules else None)
