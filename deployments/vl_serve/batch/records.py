"""The record that a job on files writes for each page, as a dict and as Arrow columns."""

import re
from typing import TYPE_CHECKING, Any, TypedDict

from vl_engine.credentials import without_credentials

if TYPE_CHECKING:
    import pyarrow as pa


class PageAnswer(TypedDict):
    """What became of one page. With an `error`, the rest is None."""

    text: str | None
    reasoning: str | None
    finish_reason: str | None
    regions: list[dict[str, Any]] | None
    prompt_tokens: int | None
    completion_tokens: int | None
    retried: bool | None  # the first answer looped, and this is the second
    error: str | None


def failure(message: str) -> PageAnswer:
    sentence = re.sub("^the ", "The ", without_credentials(message))  # a field's name keeps its case
    return dict.fromkeys(PageAnswer.__annotations__) | {"error": sentence}  # type: ignore[return-value]


def page_schema() -> "pa.Schema":
    """`page` counts from 1. It is null in the error of a file that could not be opened."""
    import pyarrow as pa

    return pa.schema({"page": pa.int32(), "page_count": pa.int32(), "sha256": pa.string()})


def answer_schema() -> "pa.Schema":
    import pyarrow as pa

    region = pa.struct(
        {"kind": pa.string(), "label": pa.string(), "coordinates": pa.list_(pa.float64()), "time": pa.float64()}
    )
    return pa.schema(
        {
            "text": pa.string(),
            "reasoning": pa.string(),
            "finish_reason": pa.string(),
            "regions": pa.list_(region),
            "prompt_tokens": pa.int32(),
            "completion_tokens": pa.int32(),
            "retried": pa.bool_(),
            "error": pa.string(),
        }
    )


def record_schema() -> "pa.Schema":
    """`made_with` is JSON here, since its keys vary."""
    import pyarrow as pa

    return pa.schema([("source", pa.string()), *page_schema(), *answer_schema(), ("made_with", pa.string())])
