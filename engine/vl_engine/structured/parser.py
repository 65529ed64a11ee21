"""llguidance's parser, under the limits that bound the time of a mask. A child process imports it, so it is light."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

# An object's optional properties can each come next, and each takes four items of the parser's row.
MAX_OPTIONAL_PROPERTIES = 1000
_ROW_ITEMS = 4 * MAX_OPTIONAL_PROPERTIES + 100
_STEP_ITEMS = 25 * _ROW_ITEMS
_CONSUMING_THREADS = 4
_TOO_WIDE = (
    "too many alternatives are open at one place in the answer. "
    "Use fewer alternatives there, make more properties required, or group them in nested objects."
)


def new_parser(vocabulary: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=_ROW_ITEMS, step_max_items=_STEP_ITEMS, verbose_errors=False)
    return LLMatcher(vocabulary, grammar, log_level=0, limits=limits)


def consume_without_gil(parser: "LLMatcher", token_id: int) -> None:
    """llguidance releases the GIL for this only in a batch of two or more, so a failed parser comes along."""
    executor, failed = _batch_parts()
    executor.consume_token_par([(parser, token_id), (failed.deep_copy(), token_id)])


@cache
def _batch_parts() -> "tuple[LLExecutor, LLMatcher]":
    from llguidance import LLExecutor

    return LLExecutor(_CONSUMING_THREADS), new_parser(_byte_vocabulary(), "")


def error_of(parser: "LLMatcher") -> str:
    """Why the parser has failed; empty if it has not."""
    error = parser.get_error().removesuffix("<non-verbose/>").strip()
    return _TOO_WIDE if "Current row has" in error or "Too many items" in error else error


def compile_error(grammar: str) -> str:
    """Does what an engine does for a grammar's first token, with a vocabulary of bytes."""
    from llguidance import LLMatcher

    # Only this check passes over the names of special tokens, which that vocabulary lacks.
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        return messages[0]
    parser = new_parser(_byte_vocabulary(), grammar)
    parser.compute_bitmask()
    error = error_of(parser)
    return "" if "special token" in error or "token range" in error else error


def _byte_vocabulary() -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_ByteTokenizer()), slices=[])


class _ByteTokenizer:
    bos_token_id, eos_token_id = None, 256
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    special_token_ids = (eos_token_id,)

    def __call__(self, data: bytes) -> list[int]:
        return list(data)
