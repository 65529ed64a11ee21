"""Logprobs in each API's shape. They can be most of a hundred megabytes, so they are written as JSON, and lazily."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.protocol.logprobs import Logprobs
from vl_serve.api.encoding import encoded_array, to_json

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Entries = Iterable[tuple[int, Logprobs | None]]  # token ids, each with its logprobs unless it begins a prompt


class _Spelling(NamedTuple):
    text: str  # as a JSON string
    opening: str  # of the token's object in a chat's logprobs, up to its value
    characters: int  # that begin in the token


@functools.lru_cache(2**16)
def _spelling(tokenizer: Tokenizer, as_ids: bool, token_id: int) -> _Spelling:
    data = tokenizer.token_bytes(token_id)
    text = to_json(f"token_id:{token_id}" if as_ids else data.decode(errors="replace"))
    characters = sum(byte & 0xC0 != 0x80 for byte in data)  # UTF-8 lead bytes
    return _Spelling(text, f'{{"token":{text},"bytes":{to_json(list(data))},"logprob":', characters)


class LogprobEncoder:
    """Its methods return values for `json_pieces`. With `as_ids`, a token is written as "token_id:5"."""

    def __init__(self, tokenizer: Tokenizer, as_ids: bool = False) -> None:
        self._spell = functools.partial(_spelling, tokenizer, as_ids)

    def chat(self, entries: Entries) -> Any:
        """A list of `TokenLogprob`."""
        return encoded_array(self._chat_entry(token_id, entry) for token_id, entry in entries if entry)

    def prompt(self, entries: Entries, alternatives: int) -> Any:
        """vLLM's `prompt_logprobs`."""
        return encoded_array(
            self._by_token_id(token_id, entry, alternatives) if entry else "null" for token_id, entry in entries
        )

    def tokens(self, entries: Entries) -> Any:
        """This and the next three are the lists of `TextLogprobs`."""
        return encoded_array(self._spell(token_id).text for token_id, _ in entries)

    def token_logprobs(self, entries: Entries) -> Any:
        return encoded_array(repr(max(entry.chosen, _LEAST_LOGPROB)) if entry else "null" for _, entry in entries)

    def top_logprobs(self, entries: Entries, alternatives: int) -> Any:
        return encoded_array(
            self._by_text(token_id, entry, alternatives) if entry else "null" for token_id, entry in entries
        )

    def text_offsets(self, entries: Entries, offsets: dict[int, int], choice: int) -> Any:
        """`offsets[choice]` counts the characters before the choice's next token, and advances as this is encoded."""

        def items() -> Iterator[str]:
            for token_id, _ in entries:
                yield str(offset := offsets.get(choice, 0))
                offsets[choice] = offset + self._spell(token_id).characters

        return encoded_array(items())

    def _chat_entry(self, token_id: int, entry: Logprobs) -> str:
        spell = self._spell
        top = ",".join([f"{spell(other).opening}{max(value, _LEAST_LOGPROB)!r}}}" for other, value in entry.top])
        return f'{spell(token_id).opening}{max(entry.chosen, _LEAST_LOGPROB)!r},"top_logprobs":[{top}]}}'

    def _by_text(self, token_id: int, entry: Logprobs, alternatives: int) -> str:
        best: dict[str, float] = {}
        for other, value in (*entry.top[:alternatives], (token_id, entry.chosen)):
            best.setdefault(self._spell(other).text, value)  # parts of characters all read alike
        return "{" + ",".join([f"{text}:{max(value, _LEAST_LOGPROB)!r}" for text, value in best.items()]) + "}"

    def _by_token_id(self, token_id: int, entry: Logprobs, alternatives: int) -> str:
        ranked = [(token_id, entry.chosen, entry.rank)]
        ranked += [(*pair, rank) for rank, pair in enumerate(entry.top[:alternatives], 1) if pair[0] != token_id]
        spell = self._spell
        members = [
            f'"{each}":{{"logprob":{max(value, _LEAST_LOGPROB)!r},"rank":{rank},"decoded_token":{spell(each).text}}}'
            for each, value, rank in ranked
        ]
        return "{" + ",".join(members) + "}"
