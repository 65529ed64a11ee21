"""Finds where a sequence's last tokens have occurred before.

Tokens are held as a `str` with one character for each, so that Python's own substring search does the work and no
index is built. A search reads a few bytes for each token, where attention reads tens of thousands.
"""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

OPENING = 8  # a prompt's last tokens, which are put before an answer or a prediction so that its start can match


class Match(NamedTuple):
    """The `length` tokens before `position` in `text` are the sequence's last. Those from there on are the guess."""

    text: str
    position: int
    length: int  # which is the measure of how far to trust it


def pack_tokens(token_ids: Iterable[int]) -> str:
    return array("I", token_ids).tobytes().decode("utf-32-le", "surrogatepass")


def longest_match(text: str, tokens: str, shortest: int, longest: int) -> Match | None:
    """The latest of the longest matches that have a token after them. It takes one pass over `text`, backwards."""
    match, length, end = None, shortest, len(text) - 1
    while length <= min(longest, len(tokens)) and (start := text.rfind(tokens[-length:], 0, end)) >= 0:
        match = match_at(text, start + length, tokens, longest)
        length, end = match.length + 1, match.position - 1
    return match


def match_at(text: str, position: int, tokens: str, longest: int) -> Match:
    length, most = 0, min(longest, position, len(tokens))
    while length < most and text[position - 1 - length] == tokens[-1 - length]:
        length += 1
    return Match(text, position, length)
