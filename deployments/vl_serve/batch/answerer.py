"""Sends a job's requests to an engine or a server, and decides whether each answer is complete."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from vl_engine.client.engine import EngineClient
from vl_engine.client.repetition import loop_start
from vl_engine.credentials import without_credentials
from vl_engine.errors import EngineDeadError, StartupError
from vl_engine.inputs.media.download import is_host_outage
from vl_engine.retry import Retry
from vl_serve.api.answers import read_answer
from vl_serve.api.errors import as_api_error, status_of
from vl_serve.api.service import Service
from vl_serve.fleet.backend import LocalBackend
from vl_serve.http.generation import GenerationEndpoint
from vl_serve.http.routes import ROUTES
from vl_serve.settings import Settings

ENDPOINTS = {path: spec.endpoint for path, spec in ROUTES.items() if isinstance(spec.endpoint, GenerationEndpoint)}
INCOMPLETE = {
    "length": "The length limit cut the answer short. Raise max_tokens or max_model_len.",
    "repetition": "The answer fell into a loop.",
}
# For a failure that is not the request's fault, such as a renderer that was killed.
ENGINE_RETRY = Retry("answer a request", lambda error: status_of(error) == 500, seconds=3)
_SECOND_TRY = {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "min_p": 0.0}
_SECOND_TRY_SHARE = 0.9  # of the first answer's length before its loop; a shorter answer has left something out

Body = dict[str, Any]


@dataclass(frozen=True)
class Failure:
    message: str
    code: str = "invalid_request_error"
    param: str | None = None
    is_transient: bool = False  # it is no fault of the input's

    @classmethod
    def of(cls, cause: Exception) -> "Failure":
        error = as_api_error(cause)
        code = error.code or error.body()["error"]["type"]
        return cls(without_credentials(str(error)), code, error.param, error.status >= 500 or is_host_outage(error))


@dataclass(frozen=True)
class Reply:
    """An incomplete answer has both a body and a failure."""

    body: Body | None = None
    failure: Failure | None = None
    retried: bool = False  # the first answer looped, and this is the second


@dataclass(frozen=True)
class Answerer:
    post: Callable[[str, Body], Awaitable[Body]]  # raises EngineDeadError if nothing more will be answered
    seed: int | None  # the job's
    is_remote: bool = False

    async def ask(self, url: str, body: Body, key: str | None, may_be_cut: bool = False) -> Reply:
        """The seed follows from `key`, so the answer does not depend on the order, the engine or a restart.

        Nothing is cut early unless the user asks for that, since a table of equal rows looks like a loop until it ends.
        """
        if ENDPOINTS[url].operation not in ("chat", "text_completion"):  # vectors and scores are never incomplete
            return await self._ask_once(url, body)
        if key is not None and body.get("seed") is None:
            body = body | {"seed": int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])}
        first = await self._ask_once(url, body)
        if first.body is None:
            return first
        text, ending = read_answer(first.body)
        start = None if ending == "stop" or body.get("ignore_eos") else loop_start(text)
        if ending == "stop" or (ending == "length" and may_be_cut and start is None):
            return first
        if start is not None or ending == "repetition":
            seed = {} if body.get("seed") is None else {"seed": int(body["seed"]) ^ 1}
            ending, second = "repetition", await self._ask_once(url, body | _SECOND_TRY | seed)
            if second.failure and second.failure.is_transient:
                return second
            other, other_ending = read_answer(second.body) if second.body else ("", None)
            if other_ending == "stop" and len(other) >= _SECOND_TRY_SHARE * (start or 0):
                return replace(second, retried=True)
        return replace(first, failure=Failure(INCOMPLETE[ending], ending))

    async def _ask_once(self, url: str, body: Body) -> Reply:
        try:
            return Reply(await ENGINE_RETRY.call_async(lambda: self.post(url, body)))
        except EngineDeadError:
            raise
        except Exception as error:
            return Reply(failure=Failure.of(error))


@dataclass(frozen=True)
class JobModel:
    """What every engine of a job runs."""

    settings: Settings
    adapters: dict[str, str]  # from `check_adapters`
    trusted: bool = True  # its requests are the user's own, and may name any file

    def answerer(self, engine: EngineClient) -> Answerer:
        """The API of this engine, without HTTP."""
        backend = LocalBackend(engine, log_requests=False)
        service = Service(self.settings, engine.checkpoint, engine.tokenizer, backend, trusted=self.trusted)
        for name, digest in self.adapters.items():  # an engine that starts late, or again, may find a newer version
            if service.adapters.entries[name].adapter.digest.hex() != digest:
                raise StartupError(f"The adapter {name!r} has changed since the job began. Run the job again.")

        async def post(url: str, body: Body) -> Body:
            endpoint = ENDPOINTS[url]
            with service.request_context(endpoint.operation, endpoint.id_prefix, {}) as context:
                formatter = await endpoint.accept(service, service.admit(context, body), body)
                return formatter.whole(await formatter.generation.collect())

        return Answerer(post, self.settings.engine.seed)
