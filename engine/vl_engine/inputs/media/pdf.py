"""PDFs: their pages are counted, measured and drawn by child processes, under limits on time and memory.

PDFium is not thread-safe, and a page is a program that may never end. So each call has a process to itself. The process
then serves later calls, and keeps the file open for them.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from vl_engine.errors import RequestError
from vl_engine.inputs.children import ChildCrashError, ChildMemoryError, pool_of
from vl_engine.inputs.media.options import Size
from vl_engine.inputs.media.stored import FileChangedError, StoredFile

POINTS_PER_INCH = 72
_DEFAULT_DPI = 144
_SMALL_POINTS, _ENLARGED_PIXELS = 512, 1584  # on the long side. The second is a US Letter page's
_RENDERER = "vl_engine.inputs.media.pdf_renderer"
_MOST_IDLE_BYTES = 768 * 2**20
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
        call, seconds = (self.digest, None, method, arguments), min(seconds, self.seconds)
        try:
            with pool_of(_RENDERER).lend(_MOST_IDLE_BYTES, self.digest) as child:
                ask = partial(child.call, "answer", memory=self.memory, wanted=wanted)
                outcome, result = ask(call, seconds)
                if outcome == "unknown":
                    outcome, result = ask((self.digest, self.content, "page_count", ()), self.seconds)
                    if outcome == "done":
                        outcome, result = ask(call, seconds)
        except TimeoutError:
            outcome, result = "refused", f"takes over {self.seconds:g} seconds to read (page_timeout_s)"
        except ChildMemoryError:
            outcome, result = "refused", f"takes over {self.memory} bytes of memory to read (max_page_memory_bytes)"
        except ChildCrashError:
            outcome, result = "refused", "is damaged, and cannot be read"
        if outcome != "done":
            raise RequestError(f"{subject} {result or FileChangedError.REASON}.", param)
        return result


_texts: OrderedDict[tuple[bytes, tuple[int, ...]], list[str]] = OrderedDict()  # for a chat's later turns
