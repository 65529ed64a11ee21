"""The output of a job on files. It also records progress: a page is done once it has a record there."""

import collections
import enum
import os
import re
import sys
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, Self

from vl_engine.errors import StartupError
from vl_engine.inputs.media.documents import pages_within
from vl_serve.batch.line_file import LineFile
from vl_serve.batch.pages import FileTask
from vl_serve.batch.provenance import Provenance
from vl_serve.batch.sources import FoundFiles, LocalCopy, SourceFile, is_remote, source_name
from vl_serve.batch.summary import counted, out_of_date, printable

_JSON_SUFFIXES = ("", ".jsonl", ".ndjson", ".json")


class RecordStore(Protocol):
    def scan(self, note: Callable[[int, dict[str, Any]], None]) -> None: ...
    def append(self, record: dict[str, Any], /) -> int: ...
    def close(self, dropped: set[int]) -> None: ...


class RecordState(enum.IntEnum):
    MISSING = 0
    FAILED = 1
    OUTDATED = 2
    ANSWERED = 3
    CUT_SHORT = 4
    LOOPED = 5


class _FileRecords:
    """Nine bytes for each page, so that a million fit. Place 0 is for an error of the whole file."""

    __slots__ = ("errors", "keys", "page_count", "states")

    def __init__(self, page_count: int | None) -> None:
        self.page_count = page_count
        self.keys = array("q", [-1]) * ((page_count or 0) + 1)  # in the store
        self.states = bytearray(len(self.keys))
        self.errors: dict[int, str] | None = None


class Ledger:
    """Opened to go on where an earlier run stopped.

    A record that is made again is appended, and the old one is dropped on closing. A kill loses neither, and the next
    run drops the old one.
    """

    def __init__(self, output: str, listing: FoundFiles, pages: str | None, provenance: Provenance) -> None:
        self._name, self._listing, self._pages, self._provenance = source_name(output), listing, pages, provenance
        self._made_with = {name: value for name, value in provenance.record({}).items() if name != "files"}
        self._files: dict[str, _FileRecords] = {}
        self._replaced: set[int] = set()
        self._digests: dict[str, str | None] = {}  # of the files that had to be read to compare them
        self._changed_settings: dict[str, None] = {}  # ordered sets
        self._changed_files: dict[str, None] = {}
        self._store = _open_store(output)
        self._store.scan(self._note_earlier)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close(self._replaced)

    def tasks(self, retry_failed: bool = False, redo_changed: bool = False) -> Iterator[FileTask]:
        """One for each file that has pages left to answer."""
        again = {RecordState.MISSING, *[RecordState.FAILED] * retry_failed, *[RecordState.OUTDATED] * redo_changed}
        for source, file in self._listing.files.items():
            known = self._files.get(source)
            if known is None or known.page_count is None:
                if known is None or retry_failed:
                    yield FileTask(file.location)
                continue
            wanted = pages_within(self._pages, known.page_count)
            if left := tuple(page for page in wanted if known.states[page] in again):
                yield FileTask(file.location, known.page_count, left)
            elif retry_failed and known.states[0] and not wanted:  # it had none of the pages, and may have grown
                yield FileTask(file.location)

    def unfinished(self) -> list[str]:
        """The files that have neither a record for every page, nor an error."""
        sources = (source_name(task.location) for task in self.tasks())
        return [source for source in sources if source not in self._files or not self._files[source].states[0]]

    def append(self, record: dict[str, Any]) -> None:
        stamp = self._listing.files[record["source"]].stamp  # from before it was read, so a later change shows
        record = record | {"made_with": self._made_with | {"stamp": stamp}}
        self._note(self._store.append(record), record, _state(record))

    def page_count(self, source: str) -> int | None:
        return known.page_count if (known := self._files.get(source)) else None

    def states(self) -> collections.Counter[int]:
        """How many records of this job's files are in each state."""
        states: collections.Counter[int] = collections.Counter()
        for source in self._listing.files.keys() & self._files.keys():
            states.update(self._files[source].states)
        del states[RecordState.MISSING]
        return states

    def notice(self, redo: bool) -> list[str]:
        """On the earlier records: those that are out of date, and those of other files."""
        lines = []
        if outdated := self.states()[RecordState.OUTDATED]:
            lines.append(out_of_date(outdated, self._changed_settings, map(printable, self._changed_files), redo))
        if others := [source for source in self._files if source not in self._listing.files]:
            lines.append(
                f"The output also holds records of {counted(len(others), 'file')} that this job does not name, "
                f"such as {printable(others[0])}."
            )
        return lines

    def outcome(self) -> list[str]:
        states = self.states()
        failed = states[RecordState.FAILED]
        lines = [
            f"{counted(states.total() - failed, 'page')} of {counted(len(self._listing.files), 'file')} answered, "
            f"with {counted(failed, 'error')}. The records are in {self._name}."
        ]
        if cut := states[RecordState.CUT_SHORT]:
            lines.append(f"The length limit cut {counted(cut, 'answer')} short. Raise --max-tokens or --max-model-len.")
        if looped := states[RecordState.LOOPED]:
            lines.append(f'{counted(looped, "answer")} fell into a loop twice: see the finish_reason "repetition".')
        errors = collections.defaultdict(list)
        for source in self._listing.files:
            known = self._files.get(source)
            for error in known.errors.values() if known and known.errors else ():
                errors[re.sub(r"\d+", "", error)].append((source, error))  # a page or a size makes no other error
        if errors:
            commonest = max(errors.values(), key=len)
            source, error = map(printable, commonest[0])
            lines.append(f"The commonest error, in {counted(len(commonest), 'record')} from {source} on: {error}")
            lines.append("Once the cause is mended, add --retry-failed to run the failed files and pages again.")
        return lines

    def _note_earlier(self, key: int, record: dict[str, Any]) -> None:
        record = record | {"source": source_name(record["source"])}  # a stored one may hold credentials
        state = _state(record)
        if state != RecordState.FAILED and (file := self._listing.files.get(source := record["source"])):
            made_with = record["made_with"]
            settings = self._provenance.differences(made_with | {"files": {}}, state == RecordState.CUT_SHORT).settings
            changed = made_with["stamp"] != file.stamp and self._digest(file) not in (None, record["sha256"])
            self._changed_settings |= dict.fromkeys(settings)
            self._changed_files |= {source: None} if changed else {}
            state = RecordState.OUTDATED if settings or changed else state
        self._note(key, record, state)

    def _digest(self, file: SourceFile) -> str | None:
        """A file that cannot be read has not changed."""
        if file.location not in self._digests:
            try:
                self._digests[file.location] = LocalCopy(file.location).sha256()
            except OSError:
                self._digests[file.location] = None
        return self._digests[file.location]

    def _note(self, key: int, record: dict[str, Any], state: RecordState) -> None:
        source, page, count = record["source"], record["page"] or 0, record["page_count"]
        known = self._files.get(source)
        if known is None or count not in (None, known.page_count):  # the file has changed, or opens at last
            self._replaced.update(old for old in (known.keys if known else ()) if old >= 0)
            known = self._files[source] = _FileRecords(count)
        for place in {0, page}:  # a page's record also ends an error of its whole file
            if known.states[place]:
                self._replaced.add(known.keys[place])
                known.keys[place], known.states[place] = -1, RecordState.MISSING
                (known.errors or {}).pop(place, None)
        known.keys[page], known.states[page] = key, state
        if state == RecordState.FAILED:
            known.errors = known.errors or {}
            known.errors[page] = sys.intern(record["error"])


def _state(record: dict[str, Any]) -> RecordState:
    if record["error"] is not None:
        return RecordState.FAILED
    return {"length": RecordState.CUT_SHORT, "repetition": RecordState.LOOPED}.get(
        record["finish_reason"], RecordState.ANSWERED
    )


def _open_store(output: str) -> RecordStore:
    output = output.removeprefix("file://")
    suffix = os.path.splitext(output.rstrip("/"))[1].lower()
    if suffix not in (*_JSON_SUFFIXES, ".parquet"):
        raise StartupError(f"The output must end in .jsonl or .parquet (got {output}).")
    output = os.path.expanduser(output)
    if suffix == ".parquet" or is_remote(output) or output.endswith("/") or os.path.isdir(output):
        from vl_serve.batch.part_folder import PartFolder

        return PartFolder(output, ".parquet" if suffix == ".parquet" else ".jsonl")
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    return LineFile(Path(output), '{"source": "', "the records of a job on files")
