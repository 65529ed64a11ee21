"""What Ray Data's workers run: files are split into pages and rendered on CPUs, and answered where an engine is.

Each stage takes and gives Arrow tables, whose own columns it keeps. A row's state is pickled into the column `WORK`.
A stage's rows depend only on its input's, in their order too, which lets Ray run a lost task again without a repeat.
"""

import asyncio
import contextlib
import io
import itertools
import logging
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pyarrow as pa

from vl_engine.client.engine import EngineClient
from vl_engine.errors import EngineDeadError, EngineError, RequestError, StartupError
from vl_engine.inputs.media.documents import render_page
from vl_engine.inputs.media.options import MediaOptions
from vl_engine.inputs.media.sources import image_from_array
from vl_serve.batch.answerer import ENGINE_RETRY, Failure, JobModel
from vl_serve.batch.documents import PAGE_COLUMNS, THE_FILE, FileTask, Page
from vl_serve.batch.question import Question
from vl_serve.batch.records import Record
from vl_serve.scratch import temporary_files_in_scratch

RowPrompt = Callable[[dict[str, Any]], str] | None
WORK = "__vl_work"
# Those of read_binary_files, of read_images, and of either's include_paths. A row's own file goes before its name.
_FILE_COLUMNS = ("bytes", "image", "path")
_OPENED_AT_ONCE = 8  # files, in one task, since each may have to be downloaded
_CODEC = "lz4"  # a page is mostly white, and this costs far less than drawing it

logger = logging.getLogger(__name__)
_last_opened: dict[tuple[Any, ...], Page] = {}  # a worker's next task is often more of the same file


def split_files(table: pa.Table, column: str | None, question: Question) -> pa.Table:
    """Gives a row for each page of a file that is named, so that a long one is rendered by many workers.

    A file that is in its row already stays one row, since each of its pages would otherwise carry it.
    """
    column = _checked_column(table, column, [*PAGE_COLUMNS, *question.columns])
    if column == WORK:
        tasks, table = list(map(unpack, table[WORK].to_pylist())), table.drop_columns(WORK)
    elif pa.types.is_string(table[column].type) or pa.types.is_large_string(table[column].type):
        names = (os.path.expanduser(name or "").removeprefix("file://") for name in table[column].to_pylist())
        tasks = [FileTask(question, name) for name in names]
    else:
        return table

    def split(task: FileTask) -> list[Page]:
        bare = replace(task, page_count=None, left=())  # or each page would carry the numbers of all
        return [replace(page, task=bare, file=None, copy=None) for page in task.open()]

    with ThreadPoolExecutor(_OPENED_AT_ONCE) as threads:
        return with_work(table, [(row, page) for row, pages in enumerate(threads.map(split, tasks)) for page in pages])


def render_pages(
    table: pa.Table, column: str | None, question: Question, options: MediaOptions, batch_size: int
) -> Iterator[pa.Table]:
    """Yields the pages a batch at a time, so that a task never holds more."""
    if WORK in table.column_names:
        column, pages = WORK, ((row, _reopened(unpack(cell.as_py()))) for row, cell in enumerate(table[WORK]))
    else:
        column = _checked_column(table, column)
        pages = ((row, page) for row, cell in enumerate(table[column]) for page in _held_pages(cell.as_py(), question))
    while batch := [(row, _rendered(page, options)) for row, page in itertools.islice(pages, batch_size)]:
        yield with_work(table.drop_columns(column), batch)


class EngineStage:
    """An actor's engine. It gets many batches at once, so one batch's last pages run beside the next one's first.

    Without a `question`, the rows hold a job's tasks and get its records. With one, they get the answers' columns, for
    the messages in `column` or else for their pages, about which `prompt` may ask in its place.
    """

    def __init__(self, model: JobModel, question: Question | None, prompt: RowPrompt, column: str | None) -> None:
        self._refusal: StartupError | None = None
        self._until_end = contextlib.ExitStack()
        self._until_end.enter_context(temporary_files_in_scratch())
        settings = model.settings.engine
        try:
            self._answerer = model.answerer(self._until_end.enter_context(EngineClient(settings.for_single_owner())))
        except StartupError as error:  # raised from a constructor, Ray would bury it under a crash report
            self._refusal = error
        self._question, self._prompt, self._column = question, prompt, column
        self._slots = asyncio.Semaphore(2 * settings.max_num_seqs)  # the other pages wait compressed

    def __del__(self) -> None:
        self._until_end.close()

    async def __call__(self, table: pa.Table) -> pa.Table:
        if self._refusal:
            raise StartupError(str(self._refusal))
        if self._question and self._column:
            _checked_column(table, self._column, self._question.columns)
        try:
            records = await asyncio.gather(*map(self._answer, table.to_pylist()))
        except EngineDeadError as error:
            # Ray starts a lost actor again and repeats its tasks, whereas an exception would end the whole job.
            logger.error("This worker ends, so that Ray replaces it: %s", error)
            self._until_end.close()  # frees the GPUs for its successor
            os._exit(1)
        kept = table if self._column else table.drop_columns(WORK)
        if not self._question:
            return with_work(kept, list(enumerate(records)))
        of_page = {} if self._column else PAGE_COLUMNS
        added = pa.Table.from_pylist(records, pa.schema(of_page | self._question.columns))
        return pa.table([*kept.columns, *added.columns], [*kept.column_names, *added.column_names])

    async def _answer(self, row: dict[str, Any]) -> Record:
        async with self._slots:
            if self._question and self._column:
                return self._question.fields(await self._question.ask(self._answerer, row[self._column]))
            [item] = await asyncio.to_thread(unpack(row.pop(WORK)).open)
            if self._prompt and not item.failure:
                question = replace(item.task.question, prompt=self._prompt(row | item.columns()))
                item = replace(item, task=replace(item.task, question=question))
            return await item.answer(self._answerer)


def _reopened(page: Page) -> Page:
    if page.failure:
        return page
    if (key := (page.task.location, page.sha256, repr(page.task.question.settings))) not in _last_opened:
        _last_opened.clear()
        if (opened := page.task.open()[0]).sha256 != page.sha256:
            cause = opened.failure.message if opened.failure else f"{THE_FILE} changed while it was read."
            return replace(page, failure=Failure(cause, is_transient=True))
        _last_opened[key] = opened
    return replace(page, file=_last_opened[key].file)


def _held_pages(content: Any, question: Question) -> list[Page]:
    """A decoded image becomes a file again, with no compression, and so takes the same path as any other."""
    task = FileTask(question, "")
    if isinstance(content, dict):  # as Hugging Face's data sets store an image
        content = content.get("bytes")
    if isinstance(content, bytes):
        return task.open(content)
    try:
        image_from_array(content, THE_FILE).save(buffer := io.BytesIO(), "PNG", compress_level=0)
    except RequestError as error:
        return [Page(task, failure=Failure.of(error))]
    return task.open(buffer.getvalue())


def _rendered(page: Page, options: MediaOptions) -> Page:
    if page.failure or page.is_animation:  # the engine decodes that
        return page
    try:
        drawn = ENGINE_RETRY.call(lambda: render_page(page.file, page.number or 1, options, THE_FILE))
        return replace(page, file=drawn)
    except (RequestError, EngineError) as error:
        return replace(page, file=None, failure=Failure.of(error))


def with_work(table: pa.Table, works: list[tuple[int, Any]]) -> pa.Table:
    """A row for each piece of work, with the columns of the row that it came from."""
    pickles = (pickle.dumps(work) for _, work in works)
    column = [len(data).to_bytes(8) + pa.compress(data, _CODEC, asbytes=True) for data in pickles]
    rows = pa.array([row for row, _ in works], pa.int64())
    kept = {name: table[name].take(rows) for name in table.column_names}
    return pa.table(kept | {WORK: pa.array(column, pa.large_binary())})


def unpack(cell: bytes) -> Any:
    return pickle.loads(pa.decompress(cell[8:], int.from_bytes(cell[:8]), _CODEC))


def _checked_column(table: pa.Table, column: str | None, added: Iterable[str] = ()) -> str:
    column = column or next((name for name in _FILE_COLUMNS if name in table.column_names), "path")
    if column not in table.column_names:
        raise ValueError(f"The data set has no column {column!r}. Set `column` to one of {table.column_names}.")
    if taken := [name for name in added if name in table.column_names]:
        raise ValueError(f"The data set has a column {taken[0]!r}, which this stage adds. Rename or drop it first.")
    return column
