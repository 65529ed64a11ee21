"""Bounds the products of a request's sizes, such as prompts times `n` times biases, which each pass their own limit."""

import sys

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.protocol.request import Prompt
from vl_engine.sampling_params import MAX_LOGPROBS, SamplingParams, fit_to_room

_SCORED_WEIGHT = 4  # a token with its logprobs takes up to so many times the memory of one without


class RequestBudget:
    """Enforces max_sampling_entries and max_request_tokens on one request. Without `settings` it allows everything.

    A request for a single answer is bounded by the vocabulary and the context already, and is never refused here.
    """

    def __init__(self, settings: InputSettings | None, params: SamplingParams, prompts: int) -> None:
        self._params, self._answers = params, prompts * params.n
        self._most_tokens = self._most_entries = sys.maxsize
        if settings and self._answers > 1:
            self._most_tokens, self._most_entries = settings.max_request_tokens, settings.max_sampling_entries
        self._prompt_tokens = 0  # weighted
        entries = _entries(params, prompts)
        if (total := sum(entries.values())) > self._most_entries:
            name = max(entries, key=entries.__getitem__)
            raise RequestError(
                f"{name} is too large for {prompts} prompt(s) and an n of {params.n}: the copies of all lists "
                f"would hold {total} entries, and may hold {self._most_entries} (max_sampling_entries). "
                "Shorten it, or ask for fewer answers in each request.",
                name,
            )

    def prediction_tokens(self, context: int) -> int:
        """How much of a prediction is used. Each answer gets a copy."""
        return min(context, self._most_entries // self._answers)

    def add_prompt(self, prompt: Prompt) -> None:
        self._prompt_tokens += len(prompt.token_ids) * _weight(self._params.prompt_logprobs)
        if self._prompt_tokens >= self._most_tokens:
            raise self._too_many_tokens("The prompts have", "Send fewer in each request.", "prompt")

    def fit_answers(self, fitted: list[SamplingParams]) -> list[SamplingParams]:
        """Answers that may run to the end of the context share what is left. A max_tokens within it must fit."""
        params = self._params
        left = (self._most_tokens - self._prompt_tokens) // _weight(params.alternatives)
        lengths = [each.max_tokens or 0 for each in fitted]
        if params.n * sum(lengths) <= left:
            return fitted
        share = left // self._answers
        if params.max_tokens in lengths or share < max(params.min_tokens, 1):
            advice = f"Ask for fewer answers, or for at most {share} tokens in each."
            raise self._too_many_tokens(f"The prompts and {self._answers} answers could have", advice, "max_tokens")
        return [fit_to_room(each, share) for each in fitted]

    def _too_many_tokens(self, subject: str, advice: str, param: str) -> RequestError:
        return RequestError(
            f"{subject} over {self._most_tokens} tokens in all (max_request_tokens), where one with logprobs counts as "
            f"{_SCORED_WEIGHT}. {advice}",
            param,
        )


def _entries(params: SamplingParams, prompts: int) -> dict[str, int]:
    """By field. Every list travels once with each prompt, and the sampler reads some again for each answer."""
    answers, bad_words = prompts * params.n, params.bad_words or ()
    return {
        "logit_bias": answers * len(params.logit_bias or ()),
        "stop_token_ids": answers * len(params.stop_token_ids or ()),
        "allowed_token_ids": prompts * len(params.allowed_token_ids or ()),
        "bad_words": answers * len(bad_words) + prompts * sum(map(len, bad_words)),
        "stop": answers * len(params.stop_strings) + prompts * sum(map(len, params.stop_strings)),
    }


def _weight(logprobs: int | None) -> int:
    return 1 if logprobs is None else _SCORED_WEIGHT * max(-(-logprobs // MAX_LOGPROBS), 1)
