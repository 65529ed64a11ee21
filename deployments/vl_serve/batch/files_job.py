"""A job on files, and its run on one engine without Ray."""

import asyncio
import collections
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.client.engine import EngineClient
from vl_engine.config.settings import EngineSettings
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_serve.batch.answerer import Answerer, JobModel, Question
from vl_serve.batch.pages import FileTask, OpenFile, Page
from vl_serve.batch.records import failure
from vl_serve.batch.sources import source_name
from vl_serve.batch.window import Window

WriteRecord = Callable[[dict[str, Any]], None]

_OPENED_AHEAD = 8  # files, since each may have to be downloaded


@dataclass(frozen=True)
class FilesJob:
    model: JobModel
    question: Question
    pages: str | None = None  # as `page_ranges` writes them

    def check(self) -> None:
        """Raises RequestError, before any weights are loaded, for a prompt or a schema that would fail every page."""
        checkpoint = Checkpoint.from_settings(self.model.settings)
        builder = PromptBuilder(self.model.settings, checkpoint, Tokenizer(checkpoint))
        with ThreadPoolExecutor(1) as thread:  # this one may be running an event loop already, as a notebook's is
            thread.submit(asyncio.run, builder.check(self.model.params)).result()
            thread.submit(asyncio.run, builder.chat(self.question.messages({"type": "text", "text": ""}))).result()


def run_on_one_engine(job: FilesJob, engine: EngineClient, tasks: Iterator[FileTask], write: WriteRecord) -> None:
    """The engine draws each page when its turn comes. If it stops, this raises EngineDeadError."""
    answerer = Answerer(engine, job.model)

    async def record(source: str, file: OpenFile, page: Page) -> None:
        answer = failure(page.error) if page.error else await answerer.answer_page(job.question, page, file.part(page))
        write({"source": source, **page.columns(), **answer})

    async def run() -> None:
        async with Window(job.model.settings) as window:
            async for task, file in _opened(tasks, job.model.settings):
                pages = file.pages(job.pages, task)
                for page in pages:
                    await window.start(record(source_name(task.location), file, page), file.size // len(pages))

    asyncio.run(run())


async def _opened(tasks: Iterator[FileTask], settings: EngineSettings) -> AsyncIterator[tuple[FileTask, OpenFile]]:
    loop = asyncio.get_running_loop()
    upcoming = ((task, loop.run_in_executor(None, OpenFile.of, task.location, settings)) for task in tasks)
    opening = collections.deque(itertools.islice(upcoming, _OPENED_AHEAD))
    while opening:
        task, file = opening.popleft()
        opening.extend(itertools.islice(upcoming, 1))
        yield task, await file
