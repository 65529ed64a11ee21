"""Files that have pages as a job's source. A document is known by its path."""

import asyncio
import base64
import contextlib
import errno
import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from PIL import Image

from vl_engine.errors import EngineError, RequestError, StartupError
from vl_engine.inputs.media.documents import Document, open_document, pages_within
from vl_engine.inputs.media.image import read_image_file
from vl_engine.inputs.media.options import CONTRASTING
from vl_engine.inputs.media.video import file_digest
from vl_serve.batch.answerer import ENGINE_RETRY, INCOMPLETE, Answerer, Failure, Reply
from vl_serve.batch.listing import SourceFile
from vl_serve.batch.provenance import Provenance
from vl_serve.batch.question import Question
from vl_serve.batch.records import WHOLE, Outcome, Record
from vl_serve.batch.storage import LocalCopy, source_name

PAGE_COLUMNS = {"page": pa.int32(), "page_count": pa.int32(), "sha256": pa.string()}
THE_FILE = "the file"  # in errors; their record names it
_OWN_FAULTS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_PART_NAME = re.compile(r"messages\[\d\]\.content\[0\](\.\w+)*")  # of messages that the user never wrote
_TOO_LONG = re.compile(r"context length is (\d+) tokens.* has (\d+) tokens, (\d+) of them for media")
_ANSWER_TOKENS = 1024  # that advice leaves room for


@dataclass(frozen=True)
class FileTask:
    """The pages of a file that are left: `left`, if it still has `page_count` pages, and otherwise all."""

    question: Question
    location: str
    made_with: dict[str, Any] | None = None
    page_count: int | None = None
    left: tuple[int, ...] = ()

    def open(self, content: bytes | None = None) -> "list[Page]":
        """Reads `content`, if given, in place of the location. A bad file becomes one page with a failure."""
        settings, wanted = self.question.settings, self.question.pages
        try:
            copy = None if content is not None else LocalCopy(self.location)
            file = copy.path if copy else content or b""
            document = ENGINE_RETRY.call(lambda: open_document(file, settings, THE_FILE))
            size = len(file) if isinstance(file, bytes) else file.stat().st_size
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else source_name(str(error))
            failure = Failure(f"{THE_FILE} cannot be read: {cause}.", is_transient=error.errno not in _OWN_FAULTS)
            return [Page(self, failure=failure)]
        except (ValueError, EngineError) as error:  # a RequestError, or a path that no file can have
            return [Page(self, failure=Failure(str(error), is_transient=isinstance(error, EngineError)))]
        frames = 1  # an animation is one page, and a video, unless the job chooses frames as pages
        if isinstance(document.file, bytes):
            with contextlib.suppress(RequestError):  # its page will have that error
                frames = read_image_file(document.file, settings, THE_FILE).frames
        count = max(document.page_count, frames if wanted else 1)
        whole = Page(self, None, count, document.digest.hex(), None, size, frames > 1, document, copy)
        if not (numbers := self.left if self.page_count == count else pages_within(wanted, count)):
            return [replace(whole, failure=Failure(f"{THE_FILE} has {count} page(s), and none of the pages {wanted}."))]
        if self.question.per_document:
            return [whole]
        return [replace(whole, number=number, size=size // len(numbers)) for number in numbers]


@dataclass(frozen=True, slots=True)
class Page:
    task: FileTask
    number: int | None = None  # from 1; None stands for the whole file
    count: int | None = None
    sha256: str | None = None  # of the file
    failure: Failure | None = None
    size: int = 0
    is_animation: bool = False
    file: Any = field(default=None, repr=False)  # the `Document` from which the engine draws, or a `RenderedPage`
    copy: LocalCopy | None = field(default=None, repr=False)  # the document reads from it

    def open(self) -> "list[Page]":
        return [self]

    def columns(self) -> dict[str, Any]:
        return {"page": self.number, "page_count": self.count, "sha256": self.sha256}

    async def answer(self, answerer: Answerer) -> Record:
        reply = Reply(failure=self.failure) if self.failure else await self._ask(answerer)
        if failure := reply.failure:
            reply = replace(reply, failure=replace(failure, message=self._reworded(failure.message)))
        made_with = None if failure and failure.is_transient else self.task.made_with
        fields = self.task.question.fields(reply)
        return {"source": source_name(self.task.location), **self.columns(), **fields, "made_with": made_with}

    def part(self) -> dict[str, Any]:
        """A message's part, from which the engine draws."""
        wanted, pages = self.task.question.pages, None
        if isinstance(self.file, Document) and (wanted or self.count != 1):
            pages = self.number or (wanted and pages_within(wanted, self.count or 0))
        return {"type": "file", "file": self.file, "pages": pages}

    async def _ask(self, answerer: Answerer) -> Reply:
        try:
            part = await asyncio.to_thread(ENGINE_RETRY.call, self._upload) if answerer.is_remote else self.part()
        except (RequestError, EngineError, OSError) as error:
            return Reply(failure=Failure.of(error))
        return await self.task.question.ask(answerer, self.task.question.messages(part), f"{self.sha256} {self.number}")

    def _upload(self) -> dict[str, Any]:
        """A page of a longer document is drawn here, or each request would carry the whole file."""
        assert self.copy
        if self.number and self.file.page_count > 1:
            dpi = self.task.question.settings.mm_processor_kwargs.get("dpi")
            [size] = self.file.page_sizes([self.number], dpi, THE_FILE)
            pixels = self.file.pixels(self.number, size, CONTRASTING, THE_FILE)
            Image.fromarray(pixels).resize(size).save(buffer := io.BytesIO(), "PNG", compress_level=1)
            content, pages = buffer.getvalue(), None
        else:
            content, pages = self.copy.path.read_bytes(), self.part()["pages"]
        return {"type": "file", "file_data": base64.b64encode(content).decode(), "pages": pages}

    def _reworded(self, message: str) -> str:
        if not (self.task.question.per_document and (found := _TOO_LONG.search(message))):
            return _PART_NAME.sub(THE_FILE, message)
        context, tokens, media = map(int, found.groups())
        pages = len(pages_within(self.task.question.pages, self.count or 0))
        room = max(context - (tokens - media) - min(_ANSWER_TOKENS, context // 4), 0)
        return (
            f"{THE_FILE} takes {tokens} tokens, and the context has {context}. It would fit with --max-model-len "
            f"{tokens + _ANSWER_TOKENS}, with --pages that choose {room * pages // media} of these {pages}, or with a "
            f"max_pixels that leaves {room // pages} tokens for each page."
        )


class DocumentSource:
    opening = '{"source": "'

    def __init__(self, files: Mapping[str, SourceFile], question: Question, provenance: Provenance) -> None:
        self.inputs, self.question, self._provenance = files, question, provenance
        self.columns = {"source": pa.string(), **PAGE_COLUMNS, **question.columns, "made_with": None}
        self.noun = "document" if question.per_document else "page"
        self._digests: dict[str, str | None] = {}  # of the files that had to be read to compare them
        folders = {os.path.dirname(f.folder) if f.folder == f.location else f.folder for f in files.values()}
        self._root = len(os.path.commonprefix([source_name(each).split("/") for each in folders]))  # noqa: RUF071

    def outcome(self, record: Record) -> Outcome:
        page, ending = record["page"], record.get("finish_reason")
        if not self.columns.keys() <= record.keys():
            raise ValueError("answers and vectors do not mix")
        if record["prompt_tokens"] and (page is None) != self.question.per_document:
            raise StartupError("One output cannot hold answers with and without --per-document. Name another.")
        name = source_name(record["source"])  # an older record may hold credentials
        error = record["error"] or INCOMPLETE.get(ending or "")
        return Outcome(name, page or WHOLE, record["page_count"], record.get("text"), ending, error)

    def is_stale(self, name: str, record: Record) -> bool:
        """Whether the content has changed since the record was made. A file that cannot be read has not."""
        file, made_with = self.inputs[name], record["made_with"]
        if made_with and made_with["stamp"] == file.stamp:
            return False
        if record["sha256"] and name not in self._digests:
            try:
                self._digests[name] = file_digest((copy := LocalCopy(file.location)).path).hex()  # noqa: F841
            except (FileNotFoundError, PermissionError, IsADirectoryError):
                self._digests[name] = None
        return not record["sha256"] or self._digests[name] not in (None, record["sha256"])

    def wanted(self, page_count: int | None) -> list[int]:
        by_page = not self.question.per_document
        return pages_within(self.question.pages, page_count) if by_page and page_count is not None else [WHOLE]

    def tasks(self, left: Mapping[str, tuple[int | None, list[int]]]) -> Iterator[FileTask]:
        for name, (count, pages) in left.items():
            file = self.inputs[name]
            made_with = self._provenance.made_with | {"stamp": file.stamp}  # from before it is read
            yield FileTask(self.question, file.location, made_with, None if pages == [WHOLE] else count, tuple(pages))

    def file_name(self, name: str) -> tuple[str, str]:
        """Its path below the deepest folder that holds all that --files names, as a stem and a suffix."""
        return os.path.splitext("/".join(part for part in name.split("/")[self._root :] if part.strip(".")))
