"""What Ray Data's workers run: files are split into pages and rendered on CPUs, and answered where an engine is.

Each stage takes and gives Arrow tables, whose own columns it keeps. A row's state travels pickled in the column `WORK`.
A stage's rows depend only on its input's, in their order too, which lets Ray run a lost task again without a repeat.
"""

import asyncio
import dataclasses
import functools
import io
import logging
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from vl_engine.client.engine import EngineClient
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineDeadError, EngineError, RequestError, StartupError
from vl_engine.inputs.media.documents import RenderedPage, render_page
from vl_engine.inputs.media.options import MediaOptions
from vl_engine.inputs.media.sources import image_from_array
from vl_serve.batch.answerer import Answerer, JobModel, Question
from vl_serve.batch.pages import THE_FILE, FileTask, OpenFile, Page
from vl_serve.batch.records import PageAnswer, answer_schema, failure, page_schema
from vl_serve.batch.retries import with_retries

WORK = "__vl_work"
# Those of read_binary_files, of read_images, and of either's include_paths. A row's own file goes before its name.
_FILE_COLUMNS = ("bytes", "image", "path")
_OPENED_AT_ONCE = 8  # files, in one task, since each may have to be downloaded
_CODEC = "lz4"  # a page is mostly white, and this costs far less than drawing it

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PageWork:
    """A page on its way: first the `location` of its file, and then its compressed pixels."""

    page: Page
    location: str | None = None
    rendered: RenderedPage | None = None  # without its pixels
    shape: tuple[int, ...] = ()
    compressed: bytes = b""
    animation: dict[str, Any] | None = None  # its part, since the engine decodes it

    def part(self) -> dict[str, Any]:
        if self.animation:
            return self.animation
        assert self.rendered
        pixels = np.frombuffer(pa.decompress(self.compressed, int(np.prod(self.shape)), _CODEC), np.uint8)
        return {"type": "image", "image": dataclasses.replace(self.rendered, pixels=pixels.reshape(self.shape))}


def split_files(table: pa.Table, column: str | None, settings: EngineSettings, pages: str | None) -> pa.Table:
    """Gives a row for each page of a file that is named, so that a long one is rendered by many workers.

    A file that is in its row already stays one row, since each of its pages would otherwise carry it.
    """
    column = _file_column(table, column)
    _check_columns(table, column, [*page_schema().names, *answer_schema().names])
    if column == WORK:
        tasks = [pickle.loads(task) for task in table[WORK].to_pylist()]
        table = table.drop_columns(WORK)
    elif pa.types.is_string(table[column].type) or pa.types.is_large_string(table[column].type):
        tasks = [FileTask(os.path.expanduser(name or "").removeprefix("file://")) for name in table[column].to_pylist()]
    else:
        return table

    def split(task: FileTask) -> list[PageWork]:
        return [PageWork(page, task.location) for page in OpenFile.of(task.location, settings).pages(pages, task)]

    with ThreadPoolExecutor(_OPENED_AT_ONCE) as threads:
        return _with_work(table, [(row, work) for row, works in enumerate(threads.map(split, tasks)) for work in works])


def render_pages(
    table: pa.Table,
    column: str | None,
    settings: EngineSettings,
    pages: str | None,
    options: MediaOptions,
    batch_size: int,
) -> Iterator[pa.Table]:
    """Yields the pages a batch at a time, so that a task never holds more."""
    if WORK in table.column_names:
        works, kept = _named_pages(table, settings), table.drop_columns(WORK)
    else:
        column = _file_column(table, column)
        works, kept = _held_pages(table, column, settings, pages), table.drop_columns(column)
    batch = []
    for row, page, file in works:
        batch.append((row, _rendered(page, file, options)))
        if len(batch) == batch_size:
            yield _with_work(kept, batch)
            batch = []
    if batch:
        yield _with_work(kept, batch)


class EngineStage:
    """An actor's engine. It gets many batches at once, so one batch's last pages run beside the next one's first."""

    def __init__(
        self, model: JobModel, question: Callable[[dict[str, Any]], Question] | None, column: str | None
    ) -> None:
        """Without a `question`, `column` holds each row's messages."""
        self._refusal: StartupError | None = None
        try:
            self._engine = EngineClient(model.settings.for_single_owner())
            self._answerer = Answerer(self._engine, model)
        except StartupError as error:  # raised from a constructor, Ray would bury it under a crash report
            self._refusal = error
        self._question, self._column = question, column or "messages"
        self._slots = asyncio.Semaphore(2 * model.settings.max_num_seqs)  # the other pages wait compressed

    def __del__(self) -> None:
        if engine := getattr(self, "_engine", None):
            engine.close()

    async def __call__(self, table: pa.Table) -> pa.Table:
        if self._refusal:
            raise StartupError(str(self._refusal))
        try:
            if self._question is None:
                _check_columns(table, self._column, answer_schema().names)
                answers = await asyncio.gather(*map(self._answer_messages, table[self._column].to_pylist()))
            else:
                works = [pickle.loads(work) for work in table[WORK].to_pylist()]
                rows = table.to_pylist() if table.num_columns > 1 else [{}] * len(works)
                answers = await asyncio.gather(*map(self._answer_page, works, rows))
                table = _beside(table.drop_columns(WORK), [work.page.columns() for work in works], page_schema())
        except EngineDeadError as error:
            # Ray starts a lost actor again and repeats its tasks, whereas an exception would end the whole job.
            logger.error("This worker ends, so that Ray replaces it: %s", error)
            self._engine.close()  # frees the GPUs for its successor
            os._exit(1)
        return _beside(table, answers, answer_schema())

    async def _answer_page(self, work: PageWork, row: dict[str, Any]) -> PageAnswer:
        if work.page.error:
            return failure(work.page.error)
        assert self._question
        row.pop(WORK, None)
        async with self._slots:
            return await self._answerer.answer_page(self._question(row | work.page.columns()), work.page, work.part())

    async def _answer_messages(self, messages: Any) -> PageAnswer:
        async with self._slots:
            return await self._answerer.answer(messages)


def _named_pages(table: pa.Table, settings: EngineSettings) -> Iterator[tuple[int, Page, OpenFile]]:
    for row, data in enumerate(table[WORK].to_pylist()):
        work = pickle.loads(data)
        if work.page.error:
            yield row, work.page, OpenFile()
            continue
        file = _open_again(work.location, work.page.sha256, pickle.dumps(settings))
        if file.document is None or file.document.digest.hex() != work.page.sha256:
            _open_again.cache_clear()
            yield (
                row,
                dataclasses.replace(work.page, error=file.error or f"{THE_FILE} changed while it was read."),
                file,
            )
        else:
            yield row, work.page, file


@functools.lru_cache(2)
def _open_again(location: str, sha256: str, settings: bytes) -> OpenFile:
    """A worker's next task is often more of the same file, which is then neither fetched nor hashed again."""
    return OpenFile.of(location, pickle.loads(settings))


def _held_pages(
    table: pa.Table, column: str, settings: EngineSettings, pages: str | None
) -> Iterator[tuple[int, Page, OpenFile]]:
    for row, value in enumerate(table[column]):
        content = value.as_py()
        if isinstance(content, dict):  # as Hugging Face's data sets store an image
            content = content.get("bytes")
        file = OpenFile.of(content, settings) if isinstance(content, bytes) else _open_array(content, settings)
        for page in file.pages(pages):
            yield row, page, file


def _open_array(pixels: Any, settings: EngineSettings) -> OpenFile:
    """A decoded image becomes a file again, with no compression, and so takes the same path as any other."""
    try:
        image_from_array(pixels, THE_FILE).save(buffer := io.BytesIO(), "PNG", compress_level=0)
    except RequestError as error:
        return OpenFile(error=str(error))
    return OpenFile.of(buffer.getvalue(), settings)


def _rendered(page: Page, file: OpenFile, options: MediaOptions) -> PageWork:
    if page.error:
        return PageWork(page)
    assert file.document and page.number
    if file.frames > 1:
        return PageWork(page, animation=file.part(page))
    try:
        rendered = with_retries(functools.partial(render_page, file.document, page.number, options, THE_FILE))
    except (RequestError, EngineError) as error:
        return PageWork(dataclasses.replace(page, error=str(error)))
    pixels = np.ascontiguousarray(rendered.pixels)
    empty = dataclasses.replace(rendered, pixels=np.empty(0, np.uint8))
    return PageWork(page, None, empty, pixels.shape, pa.compress(pixels.reshape(-1), _CODEC, asbytes=True))


def _with_work(table: pa.Table, works: list[tuple[int, PageWork]]) -> pa.Table:
    """A row for each piece of work, with the columns of the row that it came from."""
    column = pa.array([pickle.dumps(work) for _, work in works], pa.large_binary())
    rows = pa.array([row for row, _ in works], pa.int64())
    return pa.table({**{name: table[name].take(rows) for name in table.column_names}, WORK: column})


def _beside(table: pa.Table, rows: list[Any], schema: pa.Schema) -> pa.Table:
    added = pa.Table.from_pylist(rows, schema)
    return pa.table([*table.columns, *added.columns], [*table.column_names, *added.column_names])


def _file_column(table: pa.Table, given: str | None) -> str:
    return given or next((name for name in _FILE_COLUMNS if name in table.column_names), "path")


def _check_columns(table: pa.Table, column: str, added: list[str]) -> None:
    if column not in table.column_names:
        raise ValueError(f"The data set has no column {column!r}. Set `column` to one of {table.column_names}.")
    if taken := [name for name in added if name in table.column_names]:
        raise ValueError(f"The data set has a column {taken[0]!r}, which this stage adds. Rename or drop it first.")
