"""Tells from a prompt that the model will reason first, and parts its reasoning from its answer as they stream."""

import re

from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.protocol.reasoning import CLOSE, OPEN, SEPARATOR
from vl_engine.sampling_params import StructuredOutputsParams

_TAG_TOKENS = 24  # enough for a role, a tag and the space around it, even at a token a byte
_THINKING_TURN = re.compile(rf"assistant\s*{OPEN}")


def opens_reasoning(prompt_ids: list[int], tokenizer: Tokenizer) -> bool:
    """Whether the prompt ends in <think>, or in an assistant's turn that begins with one and has not closed it.

    A tag that a message merely mentions opens nothing.
    """
    if tokenizer.decode(prompt_ids[-_TAG_TOKENS:]).rstrip().endswith(OPEN):
        return True
    try:
        start = len(prompt_ids) - prompt_ids[::-1].index(tokenizer.special_ids["<|im_start|>"])
    except (KeyError, ValueError):
        return False
    if not _THINKING_TURN.match(tokenizer.decode(prompt_ids[start : start + _TAG_TOKENS])):
        return False
    turn = tokenizer.decode(prompt_ids[start:])
    return turn.rfind(OPEN) > turn.rfind(CLOSE)


def spells_out_reasoning(constraint: StructuredOutputsParams | None) -> bool:
    """Whether a regex or a grammar writes the closing tag itself, and so describes the whole output."""
    texts = (constraint.regex, constraint.grammar) if constraint else ()
    return any(isinstance(text, str) and "/think>" in text for text in texts)  # its slash may be escaped


class ReasoningParser:
    """An incremental parser. However the text is cut into pieces, it gives the same reasoning and answer.

    The closing tag, the line break before it and the blank line after it belong to neither.
    """

    def __init__(self) -> None:
        self.open = True
        self._held = ""  # it may be the line break before the tag, or the start of the tag
        self._separator = SEPARATOR  # what is left of it to drop

    def push(self, text: str) -> tuple[str, str]:
        """What the text adds to the reasoning, and to the answer."""
        if not self.open:
            return "", self._without_separator(text)
        reasoning, closed, answer = (self._held + text).partition(CLOSE)
        if closed:
            self.open, self._held = False, ""
            return reasoning.removesuffix("\n"), self._without_separator(answer)
        start = reasoning.rfind("<")
        if start < 0 or not CLOSE.startswith(reasoning[start:]):
            start = len(reasoning)
        safe = reasoning[:start].removesuffix("\n")
        self._held = reasoning[len(safe) :]
        return safe, ""

    def flush(self) -> str:
        """The reasoning that was held back, once the output has ended."""
        held, self._held = self._held, ""
        return held

    def _without_separator(self, text: str) -> str:
        while text and self._separator:
            if text[0] == self._separator[0]:
                text, self._separator = text[1:], self._separator[1:]
            else:
                self._separator = ""
        return text
