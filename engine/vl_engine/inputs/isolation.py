"""Calls one function in a child process, and keeps slow calls from delaying quick ones."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from vl_engine.inputs.children import QUICK_NICENESS, pool_of

_QUICK_WORKERS, _SLOW_WORKERS = 6, 2
_SLOW_NICENESS = 15
_MOST_IDLE_BYTES = 192 * 2**20


class IsolatedRunner:
    """Runs calls in child processes, so that quick ones never wait for slow ones.

    A call first gets `quick_s` of CPU time. If that is too little it starts again, in a queue of its own and at a lower
    priority, with all its time. A call that is cancelled before it starts is never made.
    """

    def __init__(self, name: str, quick_s: float) -> None:
        self._quick_s = quick_s
        self._quick = ThreadPoolExecutor(_QUICK_WORKERS, name)
        self._slow = ThreadPoolExecutor(_SLOW_WORKERS, f"{name}-slow")

    async def run(self, function: str, *arguments: Any, seconds: float, memory: int) -> tuple[Any, bool]:
        """The result of `run_isolated`, and whether it was slow."""
        call, loop = partial(run_isolated, function, *arguments, memory=memory), asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._quick, partial(call, seconds=min(seconds, self._quick_s))), False
        except TimeoutError:
            if seconds <= self._quick_s:
                raise
        return await loop.run_in_executor(self._slow, partial(call, seconds=seconds, niceness=_SLOW_NICENESS)), True


def run_isolated(function: str, *arguments: Any, seconds: float, memory: int, niceness: int = QUICK_NICENESS) -> Any:
    """Calls "module:name". See `Child.call`."""
    module, name = function.split(":")
    with pool_of(module, niceness).lend(_MOST_IDLE_BYTES) as child:
        return child.call(name, arguments, seconds, memory)
