"""A job's output as a folder of parts, for Parquet and for object storage, where nothing can be appended to."""

import fcntl
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Set
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileSelector, LocalFileSystem

from vl_engine.errors import StartupError
from vl_serve.batch.records import record_schema
from vl_serve.batch.sources import filesystem_of, is_remote, source_name

_RECORDS_A_PART = 4096
# A kill loses the records that no part holds yet: those of a tenth of the job's time, within these bounds.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 1.0, 60.0


class PartFolder:
    """A part appears whole or not at all. A record's key is its place among all of them.

    A local folder is locked until it is closed. Object storage has no lock.
    """

    def __init__(self, location: str, suffix: str) -> None:
        self._name, self._suffix = source_name(location), suffix
        self._lock: int | None = None
        self._parts: dict[str, range] = {}  # the keys in each, oldest first
        self._pending: list[dict[str, Any]] = []
        self._next_key = self._next_part = 0
        self._opened_at = self._written_at = time.monotonic()
        if is_remote(location):
            self._filesystem, self._path = filesystem_of(location)
        else:
            self._filesystem, self._path = LocalFileSystem(), os.path.abspath(location)
        if self._filesystem.get_file_info(self._path).is_file:
            raise StartupError(f"{self._name} is a file, and this output is a folder of parts. Name another.")
        if not is_remote(location):
            os.makedirs(self._path, exist_ok=True)
            self._lock = os.open(self._path, os.O_RDONLY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._unlock()
                raise StartupError(f"Another job is writing to {location}.") from None

    def scan(self, note: Callable[[int, dict[str, Any]], None]) -> None:
        """Passes each record to `note`, oldest first."""
        entries = self._filesystem.get_file_info(FileSelector(self._path, allow_not_found=True))
        # Readers of Parquet pass over the names that begin with a dot or an underscore too.
        for name in sorted(entry.base_name for entry in entries if entry.base_name[0] not in "._"):
            try:
                if not (found := re.fullmatch(rf"part-(\d{{8}})-\w+\{self._suffix}", name)):
                    raise ValueError
                for key, record in zip(self._keys(name, len(records := self._read(name))), records, strict=True):
                    note(key, record)
            except (ValueError, KeyError, TypeError):
                self._unlock()
                message = f"{self._name} holds {name}, which is not a part of a job's records. Name another output."
                raise StartupError(message) from None
            self._next_part = int(found[1]) + 1

    def append(self, record: dict[str, Any]) -> int:
        key = self._next_key + len(self._pending)
        self._pending.append(record)
        now = time.monotonic()
        wait = min(max((now - self._opened_at) / 10, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
        if len(self._pending) >= _RECORDS_A_PART or now - self._written_at >= wait:
            self._write_pending()
        return key

    def close(self, dropped: Set[int]) -> None:
        """Writes what is pending, and then takes out the records with these keys, from the oldest part on."""
        try:
            self._write_pending()
            for name, keys in self._parts.items():
                if dropped and not dropped.isdisjoint(keys):
                    if kept := [each for key, each in zip(keys, self._read(name), strict=True) if key not in dropped]:
                        self._write(name, kept)
                    else:
                        self._filesystem.delete_file(f"{self._path}/{name}")
        finally:
            self._unlock()

    def _keys(self, name: str, count: int) -> range:
        self._parts[name] = range(self._next_key, self._next_key + count)
        self._next_key += count
        return self._parts[name]

    def _write_pending(self) -> None:
        if self._pending:
            # Two jobs on one bucket then repeat pages, which the next run mends, and overwrite nothing.
            name = f"part-{self._next_part:08}-{secrets.token_hex(4)}{self._suffix}"
            self._write(name, self._pending)
            self._keys(name, len(self._pending))
            self._pending, self._next_part, self._written_at = [], self._next_part + 1, time.monotonic()

    def _read(self, name: str) -> list[dict[str, Any]]:
        with self._filesystem.open_input_stream(f"{self._path}/{name}") as stream:
            data = stream.read()
        if self._suffix != ".parquet":
            return [json.loads(line) for line in data.splitlines()]
        records = pq.ParquetFile(pa.BufferReader(data)).read().to_pylist()
        return [record | {"made_with": json.loads(record["made_with"])} for record in records]

    def _write(self, name: str, records: list[dict[str, Any]]) -> None:
        if self._suffix == ".parquet":
            rows = [record | {"made_with": json.dumps(record["made_with"])} for record in records]
            pq.write_table(pa.Table.from_pylist(rows, record_schema()), buffer := pa.BufferOutputStream())
            data = buffer.getvalue()
        else:
            data = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
        if self._lock is None:  # an object appears once its upload is complete
            with self._filesystem.open_output_stream(f"{self._path}/{name}") as stream:
                stream.write(data)
        else:
            with open(scratch := f"{self._path}/.part.new", "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch, f"{self._path}/{name}")

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
