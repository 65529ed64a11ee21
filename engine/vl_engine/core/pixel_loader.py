"""Gets the files of the images and videos that the embedding cache lacks, and decodes them in threads.

A request arrives without its files. The core asks for one only on a cache miss, and holds it only while decoding it.
A document comes once for all its pages.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from torch import Tensor

from vl_engine.core.pieces import load_pieces
from vl_engine.protocol.messages import FileRequest
from vl_engine.protocol.request import Media, PageSource, PixelSource
from vl_engine.scheduler.embeddings import EmbeddingEntry
from vl_engine.scheduler.sequence import Sequence


class SizeClass(NamedTuple):
    """Each class has threads of its own, so that nothing waits for media that are far larger."""

    kind: str
    most_pixels: float  # to decode
    at_once: int  # files being fetched or decoded. As many threads again are spare: see `_has_room`
    niceness: int  # a video takes the CPU time that steps and images leave


SIZE_CLASSES = (
    SizeClass("image", 4e6, 8, 0),  # screenshots
    SizeClass("image", math.inf, 8, 0),  # photos
    SizeClass("page", math.inf, 8, 0),  # of a document, whose size says little about its cost
    SizeClass("video", 1e9, 4, 5),  # up to about 15 seconds at 1080p
    SizeClass("video", math.inf, 4, 15),
)
_SPARE_DOCUMENTS = 2


def size_class(media: Media) -> SizeClass:
    pixels = media.original_size[0] * media.original_size[1] * media.decoded_frames
    kind = "page" if media.document_key else media.kind
    return next(each for each in SIZE_CLASSES if each.kind == kind and pixels <= each.most_pixels)


def _file_key(media: Media) -> bytes:
    return media.document_key or media.key


class _Load(NamedTuple):
    """Whose share of the threads a load takes."""

    size: SizeClass
    file_key: bytes
    request: int  # the id of its spans, which its choices share
    tenant: str


def _has_room(load: _Load, others: list[_Load]) -> bool:
    """`others` are running in its class. Any file may be slow, so nobody gets all the threads.

    A request or a document gets half of them. A tenant who has none gets a spare one.
    """
    most = load.size.at_once
    if len(others) >= most and (len(others) >= 2 * most or any(each.tenant == load.tenant for each in others)):
        return False
    return sum(each.request == load.request or each.file_key == load.file_key for each in others) < most // 2


class _AskedFile(NamedTuple):
    """A file that has been asked for and has not come yet."""

    key: bytes  # in the `FileRequest`
    sequence: Sequence  # whose request was asked
    waiting: dict[EmbeddingEntry, Media]


class PixelLoader:
    """`on_done` is called on a decoding thread, with a future of the pieces and of the seconds that they took."""

    def __init__(self, send: Callable[[FileRequest], None], on_done: Callable[[EmbeddingEntry, Future], None]) -> None:
        self._send, self._on_done = send, on_done
        self._queued: set[EmbeddingEntry] = set()
        self._started: dict[EmbeddingEntry, _Load] = {}
        self._asked: dict[bytes, _AskedFile] = {}  # by `_file_key`
        self._documents: dict[bytes, PageSource] = {}  # likewise; the last to be used comes last
        self._lock = threading.Lock()  # guards those two
        # Image decoders and torch's resize release the GIL while they work.
        self._threads = {
            size: ThreadPoolExecutor(2 * size.at_once, "media", self._start_thread, (size.niceness,))
            for size in SIZE_CLASSES
        }

    def advance(self, new: list[EmbeddingEntry], running: list[Sequence]) -> None:
        """Starts as many loads as there is room for, in the order of the running sequences."""
        self._queued = {entry for entry in (*self._queued, *new) if entry.holders}
        with self._lock:
            self._give_up_on_ended_requests()
            if self._queued:
                self._start_loads(running)
            if self._documents:
                self._drop_documents(running)

    def provide(self, key: bytes, source: PixelSource) -> None:
        """Takes a file that was asked for, on any thread. One that is no longer needed is dropped."""
        with self._lock:
            file_key = next((file_key for file_key, asked in self._asked.items() if asked.key == key), None)
            if file_key is None:
                return
            if isinstance(source, PageSource):
                self._documents[file_key] = source
            for entry, media in self._asked.pop(file_key).waiting.items():
                self._decode(entry, media, source.for_page(media) if isinstance(source, PageSource) else source)

    def finish(self, entry: EmbeddingEntry) -> None:
        """Frees the place of a load for which `on_done` was called, or that never began."""
        del self._started[entry]

    def _give_up_on_ended_requests(self) -> None:
        """A request that has ended may never answer, so another that needs the file is asked."""
        for file_key, asked in list(self._asked.items()):
            for entry in [entry for entry in asked.waiting if asked.sequence.done or not entry.holders]:
                del asked.waiting[entry]
                self.finish(entry)
                if entry.holders:
                    self._queued.add(entry)
            if not asked.waiting:
                del self._asked[file_key]

    def _start_loads(self, running: list[Sequence]) -> None:
        busy = {size: [load for load in self._started.values() if load.size == size] for size in SIZE_CLASSES}
        for sequence in running:
            for span, entry in sequence.held:
                if entry not in self._queued:
                    continue
                load = _Load(
                    size_class(span.media), _file_key(span.media), id(sequence.spans), sequence.scheduling.tenant
                )
                if _has_room(load, busy[load.size]):
                    busy[load.size].append(load)
                    self._queued.remove(entry)
                    self._started[entry] = load
                    self._start_load(entry, span.media, sequence)

    def _start_load(self, entry: EmbeddingEntry, media: Media, sequence: Sequence) -> None:
        file_key = _file_key(media)
        if media.source:
            self._decode(entry, media, media.source)
        elif document := self._documents.pop(file_key, None):
            self._documents[file_key] = document
            self._decode(entry, media, document.for_page(media))
        elif file_key in self._asked:
            self._asked[file_key].waiting[entry] = media
        else:
            self._asked[file_key] = _AskedFile(media.key, sequence, {entry: media})
            self._send(FileRequest(sequence.seq_id, media.key))

    def _drop_documents(self, running: list[Sequence]) -> None:
        """A busy engine keeps a few that it has no more use for, since the next request may want the next page."""
        if len(self._documents) > (spare := _SPARE_DOCUMENTS if running else 0):
            needed = {span.media.document_key for each in running for span, entry in each.held if entry in self._queued}
            unneeded = [file_key for file_key in self._documents if file_key not in needed]
            for file_key in unneeded[: max(len(unneeded) - spare, 0)]:
                del self._documents[file_key]

    def _decode(self, entry: EmbeddingEntry, media: Media, source: PixelSource) -> None:
        job = self._threads[self._started[entry].size].submit(self._load, entry, media, source)
        job.add_done_callback(partial(self._on_done, entry))

    def _load(
        self, entry: EmbeddingEntry, media: Media, source: PixelSource
    ) -> tuple[list[tuple[bytes, Tensor]], float]:
        """A video or a page is given up once all its requests have been aborted."""
        started = time.perf_counter()
        pieces = load_pieces(media, source, entry.first, lambda: entry.holders > 0)
        return pieces, time.perf_counter() - started

    @staticmethod
    def _start_thread(niceness: int) -> None:
        """A thread holds this for life, so a bound method would keep the warm-up's core and its KV cache alive."""
        if niceness and sys.platform == "linux":  # there each thread has its own, which FFmpeg's threads inherit
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + niceness)
