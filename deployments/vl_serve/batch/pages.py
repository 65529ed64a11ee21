"""Opens a job's files, and splits them into pages. A file that cannot be opened becomes one page with an error."""

import contextlib
import errno
import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import EngineError, RequestError
from vl_engine.inputs.media.documents import Document, open_document, pages_within
from vl_engine.inputs.media.image import read_image_file
from vl_serve.batch.retries import with_retries
from vl_serve.batch.sources import LocalCopy

THE_FILE = "the file"  # in errors; their record names it


@dataclass(frozen=True, slots=True)
class FileTask:
    """The pages of a file that are left: `left`, if it still has `page_count` pages, and otherwise all."""

    location: str
    page_count: int | None = None
    left: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Page:
    number: int | None  # from 1; None stands for the whole file, and comes with an error
    count: int | None
    sha256: str | None  # of the file
    error: str | None = None

    def columns(self) -> dict[str, Any]:
        return {"page": self.number, "page_count": self.count, "sha256": self.sha256}


@dataclass(frozen=True)
class OpenFile:
    """It has a `document` or an `error`."""

    document: Document | None = None
    error: str | None = None
    size: int = 0  # bytes
    copy: LocalCopy | None = field(default=None, repr=False)  # `document` reads from it

    @classmethod
    def of(cls, source: str | bytes, settings: InputSettings) -> Self:
        """From a file's location or its content."""

        def attempt() -> Any:
            if isinstance(source, bytes):
                return cls(open_document(source, settings, THE_FILE), size=len(source))
            copy = LocalCopy(source)
            return cls(open_document(copy.path, settings, THE_FILE), size=copy.path.stat().st_size, copy=copy)

        try:
            return with_retries(attempt)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno in errno.errorcode else str(error)  # type: ignore[arg-type]
            return cls(error=f"{THE_FILE} cannot be read: {cause}.")
        except (ValueError, EngineError) as error:  # a RequestError, or a path that no file can have
            return cls(error=str(error))

    @cached_property
    def frames(self) -> int:
        """More than one in an animation. That is one page, and a video, unless the job chooses frames as pages."""
        if self.document and isinstance(self.document.file, bytes):
            with contextlib.suppress(RequestError):  # its page will have that error
                return read_image_file(self.document.file, self.document.settings, THE_FILE).frames
        return 1

    def part(self, page: Page) -> dict[str, Any]:
        """A message's part, from which the engine draws the page."""
        is_video = self.frames > 1 and page.count == 1
        return {"type": "file", "file": self.document, "pages": None if is_video else page.number}

    def pages(self, wanted: str | None, task: FileTask | None = None) -> list[Page]:
        """`wanted` is the job's `pages` option. The list is never empty."""
        if self.document is None:
            return [Page(None, None, None, self.error)]
        count, sha256 = max(self.document.page_count, self.frames if wanted else 1), self.document.digest.hex()
        numbers = task.left if task and task.page_count == count else pages_within(wanted, count)
        if not numbers:
            return [Page(None, count, sha256, f"{THE_FILE} has {count} page(s), and none of the pages {wanted}.")]
        return [Page(number, count, sha256) for number in numbers]
