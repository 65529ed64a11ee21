"""The options of a request for embeddings or scores."""

from dataclasses import dataclass
from typing import Literal

from vl_engine.errors import RequestError


@dataclass(kw_only=True)
class PoolingParams:
    """vLLM's names. What is left out follows Qwen's own scripts, or the pooler_config setting."""

    dimensions: int | None = None  # a vector keeps so many of its first values, and is normalised afterwards
    use_activation: bool | None = None  # False leaves a vector unnormalised, and a score a logit
    normalize: bool | None = None  # vLLM's former name; it is moved to use_activation
    instruction: str | None = None  # what the vectors or the scores are for
    truncate_prompt_tokens: int | None = None  # text is cut until the prompt has at most so many; -1: until it fits
    truncation_side: Literal["left", "right"] | None = None  # the end of a text that is cut off; None is right
    max_tokens_per_query: int | None = None  # of its text; 0 sets no limit
    max_tokens_per_doc: int | None = None
    apply_chat_template: bool | None = None  # False embeds a bare text as it is, as vLLM does
    add_generation_prompt: bool | None = None  # False ends an embedding's prompt with the user's turn
    add_special_tokens: bool | None = None  # False leaves out the <|endoftext|> that an embedding is read from

    def __post_init__(self) -> None:
        if self.use_activation is None:
            self.use_activation = self.normalize
        least = {"dimensions": 1, "truncate_prompt_tokens": -1, "max_tokens_per_query": 0, "max_tokens_per_doc": 0}
        for name, low in least.items():
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < low):
                raise RequestError(f"{name} must be a whole number of at least {low}.", name)
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError("truncation_side must be 'left' or 'right'.", "truncation_side")
