"""The keys of `speculative_config`, which are vLLM's."""

from dataclasses import dataclass
from typing import Any

from vl_engine.config.declaration import integer, non_negative, number, table

MAX_DRAFT_TOKENS = 64
_METHODS = {"suffix": "suffix", "ngram": "ngram", "[ngram]": "ngram", "ngram_gpu": "ngram"}
_METHODS |= dict.fromkeys(("mtp", "qwen3_5_mtp", "qwen3_next_mtp"), "mtp")


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """The setting, with its defaults filled in. Each number is a bound: within it, drafts follow what is measured."""

    method: str = "ngram"  # "suffix" also drafts from earlier answers, which lets callers probe each other's
    num_speculative_tokens: int = 31
    prompt_lookup_min: int = 1
    prompt_lookup_max: int | None = None
    suffix_decoding_max_tree_depth: int = 24
    suffix_decoding_max_cached_requests: int = 10_000
    suffix_decoding_max_spec_factor: float | None = None
    suffix_decoding_min_token_prob: float = 0.1
    disable_by_batch_size: int | None = None

    @property
    def longest_match(self) -> int:
        return max(self.prompt_lookup_max or self.suffix_decoding_max_tree_depth, self.prompt_lookup_min)


def speculative_config(value: Any) -> dict[str, Any]:
    """The setting's parser. Its result holds only the keys that were given, as keywords of `SpeculativeConfig`."""
    given = _KEYS(value)
    if model := given.pop("model", None):  # an older spelling of the method
        given.setdefault("method", model)
    if given.get("prompt_lookup_min", 1) > given.get("prompt_lookup_max", float("inf")):
        raise ValueError("key 'prompt_lookup_min' must be at most prompt_lookup_max")
    return given


def _method(value: Any) -> str:
    if (method := _METHODS.get(str(value).lower())) is None:
        raise ValueError(
            "must be mtp, ngram or suffix, since no draft model is run. Leave it out: answers stay the same"
        )
    return method


def _draft_tokens(value: Any) -> int:
    if (count := integer()(value)) > MAX_DRAFT_TOKENS:
        raise ValueError(f"must be at most {MAX_DRAFT_TOKENS}")
    return count


def _probability(value: Any) -> float:
    if (probability := non_negative(value)) > 1:
        raise ValueError("must be a number from 0 to 1")
    return probability


_KEYS = table(
    num_speculative_tokens=_draft_tokens,
    method=_method,
    model=_method,
    prompt_lookup_min=integer(),
    prompt_lookup_max=integer(),
    suffix_decoding_max_tree_depth=integer(),
    suffix_decoding_max_cached_requests=integer(0),
    suffix_decoding_max_spec_factor=number(),
    suffix_decoding_min_token_prob=_probability,
    disable_by_batch_size=integer(),
)
