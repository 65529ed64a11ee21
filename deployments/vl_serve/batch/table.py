"""Records as rows of Parquet and of CSV, where each field of the answers' JSON schema is a typed column."""

import contextlib
import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vl_engine.structured.schema import target_of
from vl_serve.batch.records import Outcome, Record

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_NULL = {"type": "null"}
_DEEPEST = 8  # a schema may refer to itself
_BOOKKEEPING = ("id", "response", "sha256", "made_with")  # left out of CSV


class Table:
    """`columns` has the Arrow type of each of a record's fields. One whose type is None holds JSON as a string."""

    def __init__(self, columns: Mapping[str, Any], outcome: Callable[[Record], Outcome], schema: Any = None) -> None:
        self.columns, self._outcome, self._types = columns, outcome, dict(columns)
        if "response" in columns:  # a line's answer lies deep within that
            self._types["text"] = pa.string()
        self._fields: dict[str, str] = {}  # the answer's field for each column
        for field, declared in (fields := _resolved(schema, schema).get("properties", {}) if schema else {}).items():
            column = field
            while column.lower() in map(str.lower, self._types) or (column != field and column in fields):
                column = f"answer_{column}"
            self._fields[column], self._types[column] = field, _arrow_type(declared, schema)
        self._schema = pa.schema({name: kind or pa.string() for name, kind in self._types.items()})

    def to_parquet(self, records: Iterable[Record]) -> bytes:
        rows = [{name: self._typed(name, row[name]) for name in self._types} for row in map(self._row, records)]
        pq.write_table(pa.Table.from_pylist(rows, self._schema), buffer := io.BytesIO())
        return buffer.getvalue()

    def from_parquet(self, data: bytes) -> tuple[list[Record], bool]:
        """The records, and whether they have this table's columns."""
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        records = table.select(list(self.columns)).to_pylist()
        for name in (name for name, kind in self.columns.items() if kind is None):
            for record in records:
                record[name] = record[name] and json.loads(record[name])
        return records, table.schema == self._schema

    def to_csv(self, records: Iterable[Record]) -> Iterator[bytes]:
        """With a byte-order mark, without which Excel misreads UTF-8."""
        names = [name for name in self._types if name not in _BOOKKEEPING]
        yield b"\xef\xbb\xbf" + _csv_line(names)
        for record in records:
            row = self._row(record) | {"error": self._outcome(record).error}
            yield _csv_line(row[name] for name in names)

    def _row(self, record: Record) -> dict[str, Any]:
        outcome, answer = self._outcome(record), None
        if self._fields and outcome.error is None:
            with contextlib.suppress(ValueError):  # an answer that was kept from before the schema
                answer = json.loads(outcome.text or "")
        row = {name: record.get(name) for name in self._types} | {"text": outcome.text}
        return row | {name: answer.get(key) if isinstance(answer, dict) else None for name, key in self._fields.items()}

    def _typed(self, column: str, value: Any) -> Any:
        """None for a field that its column cannot hold, such as 2.5 as an integer. `text` still has it."""
        if (kind := self._types[column]) and column in self._fields:
            with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
                return value if pa.scalar(value, kind) == pa.scalar(value).cast(kind) else None
            return None
        if value is not None and (kind is None or (kind == pa.string() and not isinstance(value, str))):
            return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
        return value


def _resolved(schema: Any, root: Any) -> dict[str, Any]:
    """Follows a reference, and takes a choice between one type and null for that type, as pydantic writes them."""
    for _ in range(_DEEPEST):
        if not isinstance(schema, dict):
            break
        options = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ()) if each != _NULL]
        if "$ref" in schema:
            schema = target_of(root, schema)
        elif len(options) == 1:
            [schema] = options
        else:
            return schema
    return {}


def _arrow_type(schema: Any, root: Any, depth: int = 0) -> pa.DataType | None:
    """None unless all the values that the schema allows have one type."""
    schema = _resolved(schema, root) if depth < _DEEPEST else {}
    listed = schema.get("enum", [schema["const"]] if "const" in schema else [])
    declared = schema.get("type") or [_JSON_TYPES.get(type(value), "") for value in listed]
    kinds = ({declared} if isinstance(declared, str) else set(declared)) - {"null"}
    if kinds == {"array"}:
        return (item := _arrow_type(schema.get("items"), root, depth + 1)) and pa.list_(item)
    if kinds == {"object"}:
        fields = {name: _arrow_type(each, root, depth + 1) for name, each in schema.get("properties", {}).items()}
        return pa.struct(fields) if fields and None not in fields.values() else None
    return _SCALARS.get("number" if kinds == {"integer", "number"} else "+".join(kinds))


def _csv_line(values: Iterable[Any]) -> bytes:
    csv.writer(line := io.StringIO()).writerow(map(_cell, values))
    return line.getvalue().encode(errors="replace")


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula. An apostrophe before it keeps it text."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else value
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value
