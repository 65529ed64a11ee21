"""Structured output: which tokens a schema, a regex, a choice list or a grammar allows next, by llguidance."""

import json
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.protocol.fields import as_json, as_list, as_text
from vl_engine.sampling_params import StructuredOutputsParams
from vl_engine.structured.equivalents import supported
from vl_engine.structured.gbnf import gbnf_as_lark, is_gbnf
from vl_engine.structured.parser import MAX_OPTIONAL_PROPERTIES, consume_without_gil, error_of, new_parser
from vl_engine.structured.patterns import supported_regex, whole_regex
from vl_engine.structured.schema import ExpansionBudget, ExpansionError, closed, most_optional_properties

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher, LLTokenizer

# Between two JSON tokens: one space, or one line break and its indentation. A model that may write any amount of
# whitespace sometimes writes nothing else, until its tokens run out.
_WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
_CACHED_QUICK, _CACHED_SLOW = 32, 2  # compiled grammars; a slow one may take hundreds of megabytes
_QUICK_CALL_S = 0.01  # of CPU time

MAX_REASON_LENGTH = 300  # characters; the compiler quotes the grammar in its messages


@dataclass(frozen=True, kw_only=True)
class LarkGrammar(StructuredOutputsParams):
    """A constraint that has been put into llguidance's dialect of Lark."""

    param: str  # the request's field that an error in it names
    slow: bool = False  # to compile, as its check found
    salt: bytes = b""  # grammars with different salts share no cache entry
    # Lines that were made from one schema each: their numbers, from 1; what to call that schema; and its field.
    sources: tuple[tuple[range, str, str], ...] = ()

    def refusal(self, compile_error: str) -> RequestError:
        place = re.match(r"at (\d+)\(\d+\): (.*?)(?:\n +\d+ \| |\Z)", compile_error, re.DOTALL)
        for lines, subject, param in self.sources:
            if place and int(place[1]) in lines:
                return RequestError(str(unenforceable(place[2], subject)), param)
        return unenforceable(compile_error, self.param)


class Matcher:
    """The state of one sequence in its grammar. It is a `Constraint`, and only `fill` and `catch_up` ever wait.

    llguidance holds the GIL for all but a mask, even while it waits for the lexer, which the matchers of one grammar
    share. So they take `lock` first. While that is taken, or while the grammar is slow, `accept` leaves its work to the
    next `fill`, and drafts get no help.
    """

    def __init__(self, matcher: "LLMatcher", lock: threading.Lock, end_ids: Sequence[int], param: str) -> None:
        self._matcher, self._lock, self._end_ids, self._param = matcher, lock, end_ids, param
        self._pending: list[int] = []  # accepted, but not given to the parser yet
        self._slow = False  # its latest mask was, or a call since

    def fill(self, row: "np.ndarray") -> None:
        self.catch_up()
        with self._lock:
            started = time.thread_time()
            self._matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
            self._slow = time.thread_time() - started > _QUICK_CALL_S
        self._check()

    def accept(self, token_id: int) -> None:
        with self._try_parser() as quick:
            if quick:
                self._consume(token_id)
            else:
                self._pending.append(token_id)

    def catch_up(self) -> None:
        pending, self._pending = self._pending, []
        for token_id in pending:
            with self._lock:
                self._consume(token_id)

    def fork(self) -> "Matcher":
        # Not llguidance's `rollback`: after one, it may give the cached mask of the tokens that were taken back.
        fork = Matcher(self._matcher.deep_copy(), self._lock, self._end_ids, self._param)
        fork._pending, fork._slow = self._pending.copy(), self._slow
        return fork

    def allows(self, token_id: int) -> bool:
        with self._try_parser() as quick:
            return quick and self._matcher.validate_tokens([token_id]) == 1

    def forced(self) -> list[int]:
        with self._try_parser() as quick:
            return self._matcher.compute_ff_tokens() if quick else []

    @contextmanager
    def _try_parser(self) -> Iterator[bool]:
        """Whether the block may call the parser."""
        if self._slow or self._pending or not self._lock.acquire(blocking=False):
            yield False
            return
        started = time.thread_time()
        try:
            yield True
        finally:
            self._lock.release()
        self._slow = time.thread_time() - started > _QUICK_CALL_S

    def _consume(self, token_id: int) -> None:
        # An end token changes nothing: under ignore_eos, or in a step planned ahead, more tokens follow it.
        if token_id in self._end_ids and self._matcher.is_accepting():
            return
        if self._slow:
            consume_without_gil(self._matcher, token_id)
        else:
            self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise unenforceable(error_of(self._matcher), self._param)


class GrammarCompiler:
    """Makes matchers. It is thread-safe, and loads llguidance and the vocabulary at the first grammar.

    A grammar is compiled once, and each sequence gets a copy. Slow grammars have a thread of their own.
    """

    def __init__(self, checkpoint: Checkpoint, settings: InputSettings) -> None:
        self._checkpoint, self._settings = checkpoint, settings
        self._end_ids = sorted(checkpoint.eos_token_ids)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        # By `LarkGrammar.slow`.
        self._threads = {False: ThreadPoolExecutor(2, "grammar"), True: ThreadPoolExecutor(1, "slow-grammar")}
        self._parsers = {False: lru_cache(_CACHED_QUICK)(self._parser), True: lru_cache(_CACHED_SLOW)(self._parser)}

    def submit(self, params: StructuredOutputsParams, output_ids: Sequence[int]) -> Future[Matcher]:
        """`compile`, in a thread."""
        return self._threads[isinstance(params, LarkGrammar) and params.slow].submit(self.compile, params, output_ids)

    def compile(self, params: StructuredOutputsParams, output_ids: Sequence[int] = ()) -> Matcher:
        """A matcher that has already accepted `output_ids`."""
        lark = lark_of(params, self._settings.structured_outputs_config)
        parser, lock = self._parsers[lark.slow](lark.grammar, lark.salt)
        matcher = Matcher(parser.deep_copy(), lock, self._end_ids, lark.param)
        matcher._check()
        for token_id in output_ids:
            matcher.accept(token_id)
        matcher.catch_up()
        return matcher

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._checkpoint)

    def vocabulary(self) -> "LLTokenizer":
        """The first call holds the GIL for over a second with Qwen's tokens."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._vocabulary is None:
                wrapper = TokenizerWrapper(_GuidanceTokenizer(self._checkpoint, self.tokenizer))
                self._vocabulary = LLTokenizer(wrapper, eos_token=self._end_ids)
            return self._vocabulary

    def _parser(self, grammar: str, salt: bytes) -> "tuple[LLMatcher, threading.Lock]":
        """`salt` only enters the cache's key."""
        return new_parser(self.vocabulary(), grammar), threading.Lock()


def check_size(constraints: Sequence[StructuredOutputsParams], settings: InputSettings, param: str = "") -> None:
    """The limit holds for them together. Check it before translating them."""
    param = param or _param_of(constraints[0])
    texts = [text for each in constraints for text in (*each._constraints(), each.whitespace_pattern or "")]
    size = sum(len((as_text if isinstance(text, str) else as_json)(text, param).encode()) for text in texts)
    if size > settings.max_schema_bytes:
        raise RequestError(f"{param} may have at most {settings.max_schema_bytes} bytes (max_schema_bytes).", param)


def lark_of(params: StructuredOutputsParams, config: Mapping[str, Any]) -> LarkGrammar:
    """`config` is the setting structured_outputs_config."""
    if isinstance(params, LarkGrammar):
        return params
    return LarkGrammar(grammar=_grammar_of(params, config), param=_param_of(params))


def _grammar_of(params: StructuredOutputsParams, config: Mapping[str, Any]) -> str:
    param = _param_of(params)
    if params.json_object or params.json is not None:
        return f"start: {json_rule(params, config, ExpansionBudget())}"
    if params.regex is not None:
        regex = as_text(params.regex, param)
        if "(?=" in regex or "(?!" in regex:
            with refusing(param):
                regex = whole_regex(supported_regex(f"^(?:{regex})$", budget := ExpansionBudget()), budget)
        return f"start: {regex_terminal(regex)}"
    if params.choice is not None:
        if not as_list(params.choice, param):
            raise RequestError(f"The choice list in {param} must not be empty.", param)
        literals = (literal(as_text(choice, param)) for choice in params.choice)
        return f"start: CHOICE\nCHOICE: {' | '.join(literals)}"
    grammar = as_text(params.grammar, param)
    with refusing(param):
        return gbnf_as_lark(grammar) if is_gbnf(grammar) else grammar


def _schema_of(params: StructuredOutputsParams, param: str) -> Mapping[str, Any]:
    schema = {"type": "object"} if params.json_object else params.json
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        raise RequestError(f"The schema in {param} is not valid JSON.", param) from None
    if not isinstance(schema, Mapping):
        raise RequestError(f"The schema in {param} must be an object.", param)
    as_json(schema, param)
    return schema


def literal(text: str) -> str:
    """A Lark string, which is a JSON string that holds no DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_terminal(regex: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex, 'd')}/"  # \d is ASCII's digits alone, which any parser of numbers takes


def json_rule(params: StructuredOutputsParams, config: Mapping[str, Any], budget: ExpansionBudget) -> str:
    """The right side of a Lark rule."""
    param = _param_of(params)
    schema = _schema_of(params, param)
    if params.disable_any_whitespace or params.whitespace_pattern == "":
        config = {**config, "disable_any_whitespace": True}
    closes = bool(params.disable_additional_properties or config.get("disable_additional_properties"))
    with refusing(param):
        return json_syntax(enforceable(schema, closes, budget), config, as_text(params.whitespace_pattern or "", param))


def enforceable(schema: Mapping[str, Any], closes_objects: bool, budget: ExpansionBudget) -> dict[str, Any]:
    """The schema in the keywords that llguidance has. Call it within `refusing`."""
    if (optional := most_optional_properties(schema)) > MAX_OPTIONAL_PROPERTIES:
        raise ValueError(
            f"an object has {optional} optional properties in a row, and may have {MAX_OPTIONAL_PROPERTIES}. "
            "Make some required, or group them in nested objects."
        )
    return supported(closed(schema, budget) if closes_objects else schema, budget)


def json_syntax(schema: Mapping[str, Any], config: Mapping[str, Any], whitespace: str = "") -> str:
    """Lark for an `enforceable` schema. The options are ours alone: a schema's own could switch its checks off."""
    options: dict[str, Any] = {"whitespace_pattern": whitespace or _WHITESPACE}
    if config.get("disable_any_whitespace"):
        options = {"whitespace_flexible": False}
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)


@contextmanager
def refusing(param: str, subject: str | None = None) -> Iterator[None]:
    """Turns each way in which a schema or a grammar cannot be rewritten into a refusal of the field `param`."""
    try:
        yield
        return
    except RequestError:
        raise
    except ValueError as error:
        reason = str(error)
    except ExpansionError:
        reason = (
            "it is too large once the parts that allOf, anyOf and $ref join, and any lookaheads, are written out. "
            "Use fewer objects with shared parts, or make those parts smaller."
        )
    except RecursionError:
        reason = "it is too deeply nested."
    raise RequestError(str(unenforceable(reason, subject or param)), param)


class _GuidanceTokenizer:
    """The tokenizer as llguidance reads it. A leading 0xFF marks the special tokens, which no text can stand for."""

    bos_token_id = None

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(checkpoint.eos_token_ids)
        self.tokens = [self._tokenizer.token_bytes(token_id) for token_id in range(checkpoint.config.vocab_size)]
        self.special_token_ids = sorted({*self._tokenizer.special_ids.values(), *checkpoint.eos_token_ids})

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode_plain(data.decode())


def _param_of(params: StructuredOutputsParams) -> str:
    """The request's field that an error in this constraint names."""
    if isinstance(params, LarkGrammar):
        return params.param
    return "response_format" if params.json or params.json_object else "structured_outputs"


def too_slow(params: StructuredOutputsParams | None) -> RequestError:
    """For a request whose masks keep taking too long. Without a grammar, only its `bad_words` can be the cause."""
    reason = "finding the tokens that it allows takes too long (grammar_timeout_s). Make it smaller, or less ambiguous."
    return unenforceable(reason, _param_of(params) if params else "bad_words")


def unenforceable(reason: str, param: str) -> RequestError:
    return RequestError(f"{param} cannot be enforced: {reason.strip()[:MAX_REASON_LENGTH]}", param)
