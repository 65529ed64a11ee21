"""`truncate_prompt_tokens`: keeps one end of a prompt. It never cuts into an image or a video."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from vl_engine.errors import RequestError
from vl_engine.protocol.request import Prompt
from vl_engine.sampling_params import SamplingParams

_PARAM = "truncate_prompt_tokens"
_MARGIN_TOKENS = 64  # tokens this far from where a text was cut are those of the whole text


@dataclass(frozen=True)
class Truncation:
    tokens: int  # to keep
    keeps_end: bool

    @classmethod
    def of(cls, params: SamplingParams, max_model_len: int) -> Self | None:
        if (tokens := params.truncate_prompt_tokens) is None:
            return None
        if tokens == -1 and (tokens := max_model_len - (params.max_tokens or 1)) < 1:
            raise RequestError(f"With {_PARAM} at -1, max_tokens must be below {max_model_len}.", _PARAM)
        return cls(min(tokens, max_model_len - 1), params.truncation_side != "right")

    def cut(self, token_ids: Sequence[int]) -> list[int]:
        return list(token_ids[-self.tokens :] if self.keeps_end else token_ids[: self.tokens])

    def encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """The kept tokens of a text, of which not much more is tokenised than they need."""
        characters = 4 * (self.tokens + _MARGIN_TOKENS)
        while True:
            token_ids = encode(text[-characters:] if self.keeps_end else text[:characters])
            if characters >= len(text) or len(token_ids) >= self.tokens + _MARGIN_TOKENS:
                return self.cut(token_ids)
            characters *= 2

    def cut_prompt(self, prompt: Prompt, leading_markers: int) -> Prompt:
        """For a prompt with media, whose placeholders have been expanded."""
        if (excess := len(prompt.token_ids) - self.tokens) <= 0:
            return prompt
        start = excess if self.keeps_end else 0
        # The markers on both sides of the placeholders stay too.
        if prompt.spans[0].start - leading_markers < start or prompt.spans[-1].end >= start + self.tokens:
            raise self.cuts_media()
        spans = tuple(dataclasses.replace(span, start=span.start - start) for span in prompt.spans)
        return dataclasses.replace(prompt, token_ids=self.cut(prompt.token_ids), spans=spans)

    def cuts_media(self) -> RequestError:
        return RequestError(f"{_PARAM} would cut off an image or a video. Leave that out, or keep more tokens.", _PARAM)
