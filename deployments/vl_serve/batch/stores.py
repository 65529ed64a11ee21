"""Where records are kept: one local file of JSON Lines, or a folder of parts. Either survives a kill at any moment."""

import contextlib
import fcntl
import functools
import json
import os
import re
import secrets
import time
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

import numpy as np

from vl_engine.errors import StartupError
from vl_serve.batch.records import Record
from vl_serve.batch.storage import Folder, is_remote, replace_file
from vl_serve.batch.table import Table

_RECORDS_A_PART = 2048
# A kill loses the records that no part holds yet: those of a tenth of the job's time, within these bounds.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 1.0, 60.0


@contextlib.contextmanager
def open_store(location: str, opening: str, table: Table) -> "Iterator[LineFile | PartFolder]":
    """It raises unless the store can be written. A local one is locked meanwhile. Object storage has no lock."""
    suffix = ".parquet" if location.rstrip("/").lower().endswith(".parquet") else ".jsonl"
    with contextlib.ExitStack() as stack:
        if suffix == ".parquet" or is_remote(location) or location.endswith("/") or os.path.isdir(location):
            if (folder := Folder(location)).is_file():
                raise StartupError(f"{folder.name} is a file, and this output is a folder of parts. Name another.")
            if not folder.is_remote:
                os.makedirs(location, exist_ok=True)
                stack.callback(os.close, descriptor := os.open(location, os.O_RDONLY))
                _lock(descriptor, location)
            folder.write(".probe", [b"vl-serve"])
            folder.remove(".probe")
            yield PartFolder(folder, suffix, table)
        else:
            Path(location).parent.mkdir(parents=True, exist_ok=True)
            _lock((file := stack.enter_context(open(location, "a+b"))).fileno(), location)
            yield LineFile(file, opening)


def _lock(descriptor: int, path: str) -> None:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # or a job that was ending has replaced the file
            return
    raise StartupError(f"Another job is writing to {path}.")


def _line(record: Record) -> bytes:
    return json.dumps(record, ensure_ascii=False, default=np.ndarray.tolist).encode(errors="backslashreplace") + b"\n"


class LineFile:
    """A record's key is its offset. Every line begins with `opening`, so another kind of file is left alone."""

    pending = ()

    def __init__(self, file: Any, opening: str) -> None:
        self.name, self._file, self._opening = file.name, file, opening.encode()

    def scan(self) -> Iterator[tuple[Any, Record]]:
        """Oldest first. It removes a last line that a kill cut short, and raises ValueError for what is no record."""
        for offset, data in self._lines():
            if data.strip() and not self._opening.startswith(data[: len(self._opening)]):
                raise ValueError("a line that is no record")
            if data.endswith(b"\n") and data.strip():
                yield offset, json.loads(data)
            elif data.strip():
                with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
                    yield offset, json.loads(data)  # it lacks only the line's end
                    self._file.write(b"\n")
                    continue
                self._file.truncate(offset)

    def read(self, key: Any) -> Record:
        self._file.seek(key)
        return json.loads(self._file.readline())

    def append(self, record: Record) -> Any:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(_line(record))
        self._file.flush()
        return offset

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def drop(self, keys: Set[Any]) -> None:
        """The last thing to do, since it puts a new file in the place of the old."""
        if keys:
            path = Path(self.name).resolve()
            kept = (data for offset, data in self._lines() if offset not in keys)
            replace_file(path, kept, path.with_name(f".{path.name}.new"))

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        offset = self._file.seek(0)
        for data in self._file:
            yield offset, data
            offset += len(data)


class PartFolder:
    """For Parquet and for object storage, where nothing can be appended to. A record's key is its part and its row."""

    def __init__(self, folder: Folder, suffix: str, table: Table) -> None:
        self.name, self._folder, self._suffix, self._table = folder.name, folder, suffix, table
        self.pending: list[Record] = []  # for the next part
        self._to_rewrite: set[str] = set()  # parts that are empty, or have other columns than this job's
        self._records = functools.lru_cache(2)(self._read_part)
        self._opened_at = time.monotonic()
        self._begin_part(0)

    def scan(self) -> Iterator[tuple[Any, Record]]:
        """Oldest first. Readers of Parquet pass over the names that begin with a dot or an underscore too."""
        for name in sorted(name for name in self._folder.names() if name[0] not in "._"):
            if not (found := re.fullmatch(rf"part-(\d{{8}})-\w+\{self._suffix}", name)):
                raise ValueError(name)
            self._begin_part(int(found[1]) + 1)
            yield from (((name, row), record) for row, record in enumerate(self._read_part(name)))

    def read(self, key: Any) -> Record:
        return self._records(key[0])[key[1]]

    def append(self, record: Record) -> Any:
        key, now = (self._part, len(self.pending)), time.monotonic()
        self.pending.append(record)
        wait = min(max((now - self._opened_at) / 10, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
        if len(self.pending) >= _RECORDS_A_PART or now - self._begun_at >= wait:
            self.flush()
        return key

    def flush(self) -> None:
        if self.pending:
            self._write_part(self._part, self.pending)
            self.pending = []
            self._begin_part(self._number + 1)

    def drop(self, keys: Set[Any]) -> None:
        """From the oldest part on, so that a kill cannot leave an older record in the place of a newer."""
        for name in sorted(self._to_rewrite | {name for name, _ in keys}):
            if kept := [record for row, record in enumerate(self._read_part(name)) if (name, row) not in keys]:
                self._write_part(name, kept)
            else:
                self._folder.remove(name)

    def _begin_part(self, number: int) -> None:
        """Two jobs on one bucket repeat pages, which the next run mends, and overwrite nothing."""
        self._number, self._begun_at = number, time.monotonic()
        self._part = f"part-{number:08}-{secrets.token_hex(4)}{self._suffix}"

    def _read_part(self, name: str) -> list[Record]:
        if (data := self._folder.read(name)) and self._suffix == ".parquet":
            records, is_current = self._table.from_parquet(data)
        else:
            records, is_current = [json.loads(line) for line in data.splitlines()], bool(data)
        if not is_current:
            self._to_rewrite.add(name)
        return records

    def _write_part(self, name: str, records: list[Record]) -> None:
        is_parquet = self._suffix == ".parquet"
        self._folder.write(name, [self._table.to_parquet(records)] if is_parquet else map(_line, records))
