"""PDFs: their pages are counted, measured and drawn by child processes, under limits on time and memory.

PDFium is not thread-safe, and a page is a program that may never end. So each call has a process to itself. The process
then serves later calls, and keeps the file open for them.
"""

import contextlib
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any

import numpy as np
import psutil

from vl_engine.errors import EngineError, RequestError
from vl_engine.inputs.isolation import PATIENCE_S, QUICK_NICENESS, child_environment
from vl_engine.inputs.media.options import Size
from vl_engine.inputs.media.stored import FileChangedError, StoredFile

POINTS_PER_INCH = 72
_DEFAULT_DPI = 144
_SMALL_POINTS, _ENLARGED_PIXELS = 512, 1584  # on the long side. The second is a US Letter page's
_POLL_S = 0.01
_BUSY_WAIT_S = 0.02  # for a process to become free, before one more is started
_CROWDED_WAIT_S = 0.25  # the same once each core has a process, when one more would only get past slow pages
_IDLE_S = 300.0  # a process that has had no call for this long ends
_RETIRING_BYTES = 768 * 2**20  # and so does one that a call leaves this large
# CPU time for a prompt's text layers from one file: no page is begun after the first, and all stops at the second.
_TEXT_S, _TEXT_LIMIT_S = 0.15, 0.5
_KEPT_TEXTS = 64  # each is those of one prompt's pages of a file


@dataclass(frozen=True)
class Pdf:
    """Its methods block, and any thread may call them. `param` names the file in an error."""

    content: bytes | StoredFile = field(repr=False)
    digest: bytes
    seconds: float  # of CPU time, for one call
    memory: int  # bytes, likewise

    def count_pages(self, param: str) -> int:
        return self._call("page_count", (), param, param)

    def page_sizes(self, numbers: Sequence[int], dpi: float | None, param: str) -> list[Size]:
        """Without `dpi`, a small page is enlarged: its size is often wrong, as when a scan was placed at 600 dpi."""
        sizes, shapes = [], self._call("page_shapes", (list(numbers), 0 if dpi else _SMALL_POINTS), param, param)
        for number, shape in zip(numbers, shapes, strict=True):
            if shape is None or not np.isfinite(shape[:2]).all():
                raise RequestError(f"Page {number} of {param} is missing or damaged.", param)
            width, height, detail = shape
            scale = max((dpi or _DEFAULT_DPI) / POINTS_PER_INCH, min(detail, _ENLARGED_PIXELS) / max(width, height, 1))
            sizes.append((max(round(width * scale), 1), max(round(height * scale), 1)))
        return sizes

    def render(self, number: int, size: Size, param: str, wanted: Callable[[], bool] = lambda: True) -> np.ndarray:
        """uint8 [height, width, 3]. Raises CancelledError once `wanted` returns False."""
        rows = self._call("render", (number, *size), f"Page {number} of {param}", param, wanted)
        return np.frombuffer(rows, np.uint8).reshape(size[1], size[0], 3)

    def text_layers(self, numbers: Sequence[int]) -> list[str]:
        """Empty for a page that has none, or that would take long to read. What is wrong with it, `render` says."""
        key = self.digest, tuple(numbers)
        if (texts := _texts.pop(key, None)) is None:
            try:
                texts = self._call("text_layers", (list(numbers), _TEXT_S), "", "", seconds=_TEXT_LIMIT_S)
            except RequestError:
                texts = []
        _texts[key] = texts
        if len(_texts) > _KEPT_TEXTS:
            _texts.popitem(last=False)
        return texts + [""] * (len(numbers) - len(texts))

    def _call(
        self,
        method: str,
        arguments: tuple,
        subject: str,
        param: str,
        wanted: Callable[[], bool] = lambda: True,
        seconds: float = math.inf,
    ) -> Any:
        """`seconds` bounds the call further, but not the opening of the file."""
        call, limits = (self.digest, None, method, arguments), replace(self, seconds=min(seconds, self.seconds))
        with _renderers.lend(self.digest) as renderer:
            outcome, result = renderer.ask(call, limits, wanted)
            if outcome == "unknown":
                outcome, result = renderer.ask((self.digest, self.content, "page_count", ()), self, wanted)
                if outcome == "done":
                    outcome, result = renderer.ask(call, limits, wanted)
        if outcome != "done":
            raise RequestError(f"{subject} {result or FileChangedError.REASON}.", param)
        return result


class _Renderer:
    """One process of `pdf_renderer`."""

    def __init__(self) -> None:
        self.last_digest, self.last_used = b"", time.monotonic()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "vl_engine.inputs.media.pdf_renderer", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=(theirs.fileno(),),
                env=child_environment(),
                process_group=0,  # Ctrl-C is for the parent
            )
        self._stream, self._process = self._socket.makefile("rwb"), psutil.Process(self._child.pid)
        try:
            self._process.nice(os.nice(0) + QUICK_NICENESS)
            pickle.load(self._stream)
        except (EOFError, psutil.Error):
            self.stop()
            raise EngineError("The PDF renderer could not be started.") from None

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    @property
    def is_reusable(self) -> bool:
        return self.is_running and self._process.memory_info().rss < _RETIRING_BYTES

    def ask(self, call: tuple, limits: Pdf, wanted: Callable[[], bool]) -> tuple[str, Any]:
        """The outcome, with the result or the reason for a refusal. A process that passes a limit is stopped."""
        deadline = time.monotonic() + limits.seconds + PATIENCE_S
        try:
            seconds_before, memory_before = self._usage()
            pickle.dump(call, self._stream, pickle.HIGHEST_PROTOCOL)
            self._stream.flush()
            while not wait([self._socket], _POLL_S):
                seconds, memory = self._usage()
                if not wanted():
                    raise CancelledError
                if time.monotonic() > deadline:
                    raise EngineError("The server is too busy to read the PDF. Try again.")
                if seconds - seconds_before > limits.seconds:
                    return self._refuse(f"takes over {limits.seconds:g} seconds to read (page_timeout_s)")
                if memory - memory_before > limits.memory:
                    return self._refuse(f"takes over {limits.memory} bytes of memory to read (max_page_memory_bytes)")
            return pickle.load(self._stream)
        except (EOFError, OSError, pickle.UnpicklingError, psutil.Error):
            self.stop()
            status = self._child.returncode
            if status >= 0 or -status in (signal.SIGKILL, signal.SIGTERM):  # not the file's doing
                raise EngineError("The PDF renderer stopped. Try again.") from None
            return "refused", "is damaged, and cannot be read"

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()
        for end in (self._stream, self._socket, self._child.stdin):
            with contextlib.suppress(OSError):
                end.close()  # type: ignore[union-attr]

    def _refuse(self, reason: str) -> tuple[str, str]:
        self.stop()
        return "refused", reason

    def _usage(self) -> tuple[float, int]:
        return sum(self._process.cpu_times()[:2]), self._process.memory_info().rss


class _RendererPool:
    """It has as many processes as calls have lately run at once, so the callers' threads bound them."""

    def __init__(self) -> None:
        self._idle: list[_Renderer] = []
        self._started: list[_Renderer] = []  # `_starting` guards it
        self._lock = threading.Condition()
        self._starting = threading.Lock()  # one at a time, since the first to start may be enough for quick pages

    @contextlib.contextmanager
    def lend(self, digest: bytes) -> Iterator[_Renderer]:
        renderer = self._take(digest)
        try:
            yield renderer
        except BaseException:
            renderer.stop()
            raise
        if not renderer.is_reusable:
            return renderer.stop()
        renderer.last_digest, renderer.last_used = digest, time.monotonic()
        with self._lock:
            self._idle.append(renderer)
            self._lock.notify()

    def _take(self, digest: bytes) -> _Renderer:
        if renderer := self._take_idle(digest, 0):
            return renderer
        deadline = time.monotonic() + _CROWDED_WAIT_S
        with self._starting:
            self._started = [each for each in self._started if each.is_running]
            is_crowded = len(self._started) >= len(os.sched_getaffinity(0))
            if renderer := self._take_idle(digest, max(_BUSY_WAIT_S, deadline - time.monotonic() if is_crowded else 0)):
                return renderer
            self._started.append(renderer := _Renderer())
        threading.Thread(target=self._stop_when_idle, args=(renderer,), name="vl-pdf-idle", daemon=True).start()
        return renderer

    def _take_idle(self, digest: bytes, seconds: float) -> _Renderer | None:
        """One that has this file open, if there is one."""
        with self._lock:
            while self._lock.wait_for(lambda: self._idle, seconds):
                renderer = max(self._idle, key=lambda each: (each.last_digest == digest, each.last_used))
                self._idle.remove(renderer)
                if renderer.is_running:
                    return renderer
                renderer.stop()
        return None

    def _stop_when_idle(self, renderer: _Renderer) -> None:
        while renderer.is_running:
            time.sleep(_IDLE_S / 10)
            with self._lock:
                if renderer in self._idle and time.monotonic() - renderer.last_used > _IDLE_S:
                    self._idle.remove(renderer)
                    renderer.stop()


_renderers = _RendererPool()
_texts: OrderedDict[tuple[bytes, tuple[int, ...]], list[str]] = OrderedDict()  # for a chat's later turns
