"""The arguments and the results of `LLM.embed` and `LLM.score`."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vl_engine.errors import RequestError
from vl_engine.frontend.events import OutputEvent
from vl_engine.frontend.pooling import Pooling
from vl_engine.inputs.prompts.pooling_inputs import listed
from vl_engine.outputs import EmbeddingOutput, PoolingRequestOutput, ScoringOutput
from vl_engine.pooling_params import PoolingParams

_PAIRS_AT_ONCE = 32  # whose files are read together, and whose query is read once
_TOKENIZATION = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")


class Pairs(NamedTuple):
    """A part of a call to `score`: inputs as they were given, each with its name."""

    queries: list[tuple[Any, str]]
    documents: list[tuple[Any, str]]


def each_input(prompts: Any) -> Iterable[Any]:
    if isinstance(prompts, Iterator) or (isinstance(prompts, list | tuple) and not prompts):
        return prompts
    return [each for each, _ in listed(prompts, "prompts")]


def in_parts(queries: Any, documents: Any) -> list[Pairs]:
    asked, given = listed(queries, "queries"), listed(documents, "documents")
    if len(asked) not in (1, len(given)):
        raise RequestError(f"Give one query, or one for each of the {len(given)} documents.", "queries")
    cuts = (slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(given), _PAIRS_AT_ONCE))
    return [Pairs(asked if len(asked) == 1 else asked[cut], given[cut]) for cut in cuts]


def with_keywords(params: Any, tokenization_kwargs: Mapping[str, Any] | None, **keywords: Any) -> Any:
    """One `PoolingParams` or a list of them, with the options that a call gives beside them."""
    if unknown := (tokenization_kwargs or {}).keys() - _TOKENIZATION:
        message = f"tokenization_kwargs has no {min(unknown)}. Its keys are {', '.join(_TOKENIZATION)}."
        raise RequestError(message, "tokenization_kwargs")
    if isinstance(params, list | tuple):
        return [with_keywords(each, tokenization_kwargs, **keywords) for each in params]
    if not isinstance(params, PoolingParams | None):
        raise RequestError("pooling_params must be a PoolingParams, or a list of them.", "pooling_params")
    given = {name: value for name, value in {**keywords, **(tokenization_kwargs or {})}.items() if value is not None}
    return dataclasses.replace(params or PoolingParams(), **given)


def results(pooling: Pooling, events: Sequence[OutputEvent]) -> list[PoolingRequestOutput[Any]]:
    values, requests = pooling.values(events).tolist(), pooling.generation.requests
    owners = [document for _, document in pooling.pairs] if pooling.pairs else range(len(requests))
    return [
        PoolingRequestOutput[Any](
            request_id=requests[index].id,
            outputs=ScoringOutput(value) if pooling.pairs else EmbeddingOutput(value),
            prompt_token_ids=requests[index].prompt.token_ids,
            num_cached_tokens=events[index].prefill.cached_tokens,
            media=events[index].prefill.media,
        )
        for index, value in zip(owners, values, strict=True)
    ]
