"""A file in OpenAI's batch format as a job's source. A line is known by its custom_id."""

import collections
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from vl_engine.config.declaration import suggestion
from vl_engine.errors import RequestError, StartupError
from vl_serve.api.answers import read_answer
from vl_serve.api.body import parse_object
from vl_serve.api.errors import ApiError
from vl_serve.batch.answerer import ENDPOINTS, INCOMPLETE, Answerer, Body, Failure, Reply
from vl_serve.batch.provenance import Provenance
from vl_serve.batch.records import WHOLE, Outcome, Record
from vl_serve.batch.request_file import read_requests
from vl_serve.settings import ServiceSettings

ID_PREFIX = "batch_req_"
_JSON_FIELDS = ("response", "error", "retried", "made_with")
_KEYS = ("custom_id", "method", "url", "body")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "prompt")  # a prompt's limit has a default
_CONSTRAINTS = re.compile("structured_outputs|guided_.*|output_config|output_format|tools")


@dataclass(frozen=True)
class Line:
    number: int  # from 1, as an editor counts
    id: str  # follows from the content, so that it survives reordering and saving the file again
    size: int
    request: dict[str, Any]  # empty if the line is no JSON object
    failure: Failure | None  # it has no custom_id of its own, and is known by `id`
    made_with: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.id if self.failure else str(self.request["custom_id"])

    def open(self) -> "list[Line]":
        return [self]

    async def answer(self, answerer: Answerer) -> Record:
        reply = Reply(failure=self.failure) if self.failure else await self._ask(answerer)
        body, failure = reply.body, reply.failure
        problem = failure and {"code": failure.code, "message": failure.message, "param": failure.param}
        return {
            "id": self.id,
            "custom_id": self.request.get("custom_id"),
            "response": body and {"status_code": 200, "request_id": body.get("id"), "body": body},
            "error": problem and problem | {"line": self.number},
            "retried": reply.retried,
            "made_with": None if failure and failure.is_transient else self.made_with,
        }

    async def _ask(self, answerer: Answerer) -> Reply:
        try:
            url, body = _call(self.request)
        except RequestError as error:
            return Reply(failure=Failure.of(error))
        body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
        return await answerer.ask(url, body, f"{answerer.seed} {self.id}", _may_be_cut(body))


class LineSource:
    noun, opening = "line", f'{{"id": "{ID_PREFIX}'
    columns: Mapping[str, Any] = dict.fromkeys(("id", "custom_id"), pa.string()) | dict.fromkeys(_JSON_FIELDS)

    def __init__(self, path: Path, settings: ServiceSettings, provenance: Provenance) -> None:
        if not path.is_file():  # it is read twice, which a pipe cannot be
            raise StartupError(f"{path} is not a file.")
        self._path, self._settings, self._provenance = path, settings, provenance
        self.inputs: Mapping[str, Any] = {line.name: (line.id, line.number) for line in read_lines(path, settings)}
        if not self.inputs:
            raise StartupError(f"{path} holds no request.")

    def outcome(self, record: Record) -> Outcome:
        error, response = record["error"] or {}, record["response"]
        unnamed = record["custom_id"] is None or error.get("param") == "custom_id"
        text, ending = read_answer(response["body"]) if response else (None, None)
        message = error.get("message") or (INCOMPLETE[ending] if ending == "repetition" else None)
        return Outcome(record["id"] if unnamed else str(record["custom_id"]), WHOLE, None, text, ending, message)

    def is_stale(self, name: str, record: Record) -> bool:
        (id, number), made_with = self.inputs[name], record.get("made_with")
        moved = not record["response"] and record["error"]["line"] != number
        return record["id"] != id or moved or bool(made_with and self._provenance.files_changed(made_with))

    def wanted(self, page_count: int | None) -> list[int]:
        return [WHOLE]

    def tasks(self, left: Mapping[str, Any]) -> Iterator[Line]:
        """A line's files are hashed before its answer, so that one which is replaced in between shows as changed."""
        for line in read_lines(self._path, self._settings):
            if line.name in left and self.inputs[line.name][0] == line.id:
                yield replace(line, made_with=self._provenance.of_line(line.request))

    def file_name(self, name: str) -> tuple[str, str]:
        return re.sub(r'[\0-\x1f%/\\:*?"<>|]', lambda found: quote(found[0], ""), name).lstrip(".") or "_", ""


def read_lines(path: Path, settings: ServiceSettings) -> Iterator[Line]:
    """Every line that is not blank, or every item of an array. A file of any other kind raises StartupError."""
    repeats: collections.Counter[bytes] = collections.Counter()
    custom_ids: dict[str, int] = {}
    for number, data in read_requests(path, settings.max_body_bytes):
        request: dict[str, Any] = {}
        failure = None
        try:
            request = parse_object(data, settings)
            data = json.dumps(request, sort_keys=True).encode()
            custom_id = request.get("custom_id")
            if isinstance(custom_id, bool) or not isinstance(custom_id, str | int):
                raise RequestError("custom_id must be a string that names this line.", "custom_id")
            if (first := custom_ids.setdefault(str(custom_id), number)) != number:
                raise RequestError(f"Line {first} has the same custom_id.", "custom_id")
        except (RequestError, ApiError) as cause:
            failure = Failure.of(cause)
        digest = hashlib.sha256(data).digest()
        repeats[digest] += 1
        id = ID_PREFIX + hashlib.sha256(digest + str(repeats[digest]).encode()).hexdigest()[:32]
        yield Line(number, id, len(data), request, failure)


def _call(request: dict[str, Any]) -> tuple[str, Body]:
    if (unknown := next((key for key in request if key not in _KEYS), None)) is not None:
        advice = suggestion(unknown[:80], _KEYS) or f"Its keys are {', '.join(_KEYS)}."
        raise RequestError(f"{unknown[:80]} is not a key of a batch line. {advice}", unknown)
    if str(request.get("method", "POST")).upper() != "POST":
        raise RequestError("method must be POST.", "method")
    path = "/" + str(request.get("url", "chat/completions")).strip("/")
    if not (url := next((each for each in (path, f"/v1{path}") if each in ENDPOINTS), None)):  # Azure's have no /v1
        raise RequestError(f"url must be {' or '.join(ENDPOINTS)}.", "url")
    if not isinstance(body := request.get("body"), dict):
        raise RequestError("body must be an object.", "body")
    return url, body


def _may_be_cut(body: Body) -> bool:
    """Free text that ends at its line's own limit is what the line asked for."""
    form = body.get("response_format") or (body["text"].get("format") if isinstance(body.get("text"), dict) else None)
    is_free = form in (None, {"type": "text"}) and not any(map(body.get, filter(_CONSTRAINTS.fullmatch, body)))
    return is_free and any(map(body.get, _LIMITS))
