"""Lets a caller that blocks run any number of prompts, a bounded number at a time."""

import asyncio
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from vl_engine.frontend.window import Window

PREPARED_AT_ONCE = 16  # prompts whose files are being read

_Input = TypeVar("_Input")
_Prepared = TypeVar("_Prepared")


class BackgroundLoop:
    """An event loop in its own thread, so that the caller's thread may be running one already, as a notebook's is."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopped = asyncio.Event()
        threading.Thread(target=self._serve, name="vl-llm", daemon=True).start()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopped.wait())


def in_window(
    inputs: Iterator[_Input],
    prepare: Callable[[_Input], Future[_Prepared]],
    answer: Callable[[_Prepared], Future[Any]],
    media_bytes: Callable[[_Prepared], int],
    window: Window,
) -> Generator[tuple[int, Future[Any]], None, None]:
    """Yields each input's position and its last step, once that has ended. Closing it aborts those that are open.

    Prompts reach the engine in order, as the window has room.
    """
    numbered, ended = enumerate(inputs), queue.SimpleQueue[Future[Any]]()
    preparing: deque[tuple[int, Future[_Prepared]]] = deque()
    positions: dict[Future[Any], int] = {}  # of the requests in the window
    try:
        while True:
            for position, input in itertools.islice(numbered, PREPARED_AT_ONCE - len(preparing)):
                preparing.append((position, step := prepare(input)))
                step.add_done_callback(ended.put)
            if preparing and preparing[0][1].done() and not window.is_full:
                position, step = preparing.popleft()
                if step.cancelled() or step.exception():
                    yield position, step
                    continue
                positions[answering := answer(step.result())] = position
                window.add(answering, media_bytes(step.result()))
                answering.add_done_callback(ended.put)
            elif not preparing and not positions:
                return
            elif (last := ended.get()) in positions:
                window.remove(last)
                yield positions.pop(last), last
    finally:
        window.cancel()
        for _, step in preparing:
            step.cancel()
