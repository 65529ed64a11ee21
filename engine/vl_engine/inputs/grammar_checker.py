"""Refuses a schema or a grammar that does not compile, before its request is queued."""

import asyncio
import dataclasses
import hashlib
from collections import Counter
from typing import NamedTuple

from vl_engine.config.input_settings import InputSettings
from vl_engine.inputs.children import ChildCrashError
from vl_engine.inputs.isolation import IsolatedRunner
from vl_engine.sampling_params import StructuredOutputsParams
from vl_engine.structured.grammar import MAX_REASON_LENGTH, LarkGrammar, check_size, lark_of

_CACHED_OUTCOMES = 1024
_COMPILER_MEMORY = 512 * 2**20  # bytes
_QUICK_S = 0.4  # of CPU time; starting the child takes about a third of it, and a usual schema milliseconds
_KEPT_WITHOUT_WAITERS = 8  # compilations; past that, one that every request has left is dropped


class _CompileOutcome(NamedTuple):
    error: str  # empty if the grammar compiles
    slow: bool = False


class GrammarChecker:
    """Compiles each new grammar in a child process, and caches the outcome, running out of time included.

    The compiler cannot be interrupted, and a long chain of references overflows its stack.
    """

    def __init__(self, settings: InputSettings) -> None:
        self._settings = settings
        self._runner = IsolatedRunner("vl-grammar", _QUICK_S)
        self._outcomes: dict[bytes, _CompileOutcome] = {}  # least recently used first
        self._compiling: dict[bytes, asyncio.Task[_CompileOutcome]] = {}
        self._waiters: Counter[bytes] = Counter()

    async def check(self, params: StructuredOutputsParams, salt: bytes = b"") -> LarkGrammar:
        """The constraint as an engine takes it. Callers with different salts share no cache entry, here or there."""
        lark = await asyncio.to_thread(self._translate, params)
        key = hashlib.sha256(str(lark.grammar).encode()).digest() + salt
        cached = self._outcomes.pop(key, None)
        outcome = self._outcomes[key] = cached or await self._wait_for(key, str(lark.grammar))
        if outcome.error:
            raise lark.refusal(outcome.error)
        return dataclasses.replace(lark, slow=outcome.slow, salt=salt)

    def _translate(self, params: StructuredOutputsParams) -> LarkGrammar:
        if not isinstance(params, LarkGrammar):  # what that was made from has been checked
            check_size([params], self._settings)
        return lark_of(params, self._settings.structured_outputs_config)

    async def _wait_for(self, key: bytes, grammar: str) -> _CompileOutcome:
        if key not in self._compiling:
            self._compiling[key] = asyncio.create_task(self._compile(key, grammar))
        task = self._compiling[key]
        self._waiters[key] += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._waiters -= Counter([key])
            if key not in self._waiters and len(self._compiling) > _KEPT_WITHOUT_WAITERS:
                self._compiling.pop(key, task).cancel()

    async def _compile(self, key: bytes, grammar: str) -> _CompileOutcome:
        seconds = self._settings.grammar_timeout_s
        try:
            error, slow = await self._runner.run(
                "vl_engine.structured.parser:compile_error", grammar, seconds=seconds, memory=_COMPILER_MEMORY
            )
            outcome = _CompileOutcome(error[:MAX_REASON_LENGTH], slow)
        except ChildCrashError:
            outcome = _CompileOutcome("it is too large or too deeply nested.")
        except TimeoutError:
            outcome = _CompileOutcome(
                f"it did not compile in {seconds:g} seconds (grammar_timeout_s). Make it smaller."
            )
        finally:
            if self._compiling.get(key) is asyncio.current_task():
                del self._compiling[key]
        self._outcomes[key] = outcome
        if len(self._outcomes) > _CACHED_OUTCOMES:
            del self._outcomes[next(iter(self._outcomes))]
        return outcome
