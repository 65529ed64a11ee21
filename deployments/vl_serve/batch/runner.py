"""Runs a job: asks the ledger what is left, has that answered, and writes each record as it comes."""

import asyncio
import collections
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tqdm import tqdm

from vl_engine.config.settings import EngineSettings
from vl_engine.frontend.window import Window
from vl_serve.batch.answerer import Answerer
from vl_serve.batch.documents import FileTask, Page
from vl_serve.batch.exports import Export
from vl_serve.batch.ledger import Ledger
from vl_serve.batch.lines import Line
from vl_serve.batch.records import Record

Task = Line | FileTask  # what is left of one input; `open` gives its requests
Write = Callable[[Record], Future[None]]
_OPENED_AHEAD = 8  # inputs, since each may have to be downloaded


def run_job(ledger: Ledger, export: Export, answer: Callable[[Iterator[Task], Write], None]) -> None:
    """`answer` loads the model, and is not called if nothing is left.

    All writing happens on one thread of its own, which no signal interrupts. SIGTERM ends the job as Ctrl-C does.
    """
    left = {name: (ledger.inputs[name].page_count, sorted(pages)) for name, pages in ledger.left.items()}
    sizes: dict[str, int] = {}  # the requests of each input that has begun
    done = 0.0  # inputs

    def finish() -> None:
        ledger.store.flush()
        export.finish(ledger)

    def write(record: Record) -> None:
        nonlocal done
        name = ledger.append(record)
        export.update(ledger)
        done += 1 / sizes.setdefault(name, 1 + len(ledger.left.get(name, ())))
        bar.total = round((bar.n + 1) * len(left) / done)  # as if the other files were like those so far
        bar.update()

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        writer = stack.enter_context(ThreadPoolExecutor(1, "vl-writer"))
        writer.submit(export.begin, ledger).result()
        stack.callback(lambda: writer.submit(finish).result())
        if left:
            interval_s = 0.1 if sys.stderr.isatty() else 10.0  # a log gets a line now and then
            bar = stack.enter_context(tqdm(total=len(left), unit=ledger.source.noun, mininterval=interval_s))
            answer(ledger.source.tasks(left), lambda record: writer.submit(write, record))


def answer_with(answerer: Answerer, settings: EngineSettings, tasks: Iterator[Task], write: Write) -> None:
    """As many requests at once as keep an engine full. If the engine stops, this raises EngineDeadError."""

    async def record(item: Line | Page) -> None:
        await asyncio.shield(asyncio.wrap_future(write(await item.answer(answerer))))

    async def run() -> None:
        loop, opening = asyncio.get_running_loop(), collections.deque[asyncio.Future]()
        async with Window.for_engine(settings) as window:
            while (task := await asyncio.to_thread(next, tasks, None)) or opening:
                if task:
                    opening.append(loop.run_in_executor(None, task.open))
                while opening and (not task or len(opening) > _OPENED_AHEAD or opening[0].done()):
                    for item in await opening.popleft():
                        await window.start(record(item), item.size)

    asyncio.run(run())
