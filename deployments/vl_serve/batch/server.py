"""A running server, as the client of a job that has no engine of its own."""

import asyncio

import aiohttp

from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineDeadError, StartupError
from vl_engine.retry import Retry, is_transient_status
from vl_serve.api.errors import ApiError
from vl_serve.batch.answerer import Body
from vl_serve.batch.provenance import changed_settings

LOW_PRIORITY = 1000
_PER_REQUEST = ("media_io_kwargs", "mm_processor_kwargs", "repetition_detection")
_OUTAGES = (aiohttp.ClientError, TimeoutError)
_RETRY = Retry("get an answer from the server", lambda error: isinstance(error, _OUTAGES), seconds=900)
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=7200)  # at a low priority, a request may wait long


class Server:
    """`card` describes the model. A request waits while the server is full or down, and then the job ends."""

    def __init__(self, url: str, key: str | None, settings: EngineSettings) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        given = changed_settings(settings)
        if own := [name for name in given if name not in (*_PER_REQUEST, "seed", "pooler_config")]:
            raise StartupError(f"With --server, {own[0]} is the server's to set. Leave it out.")
        self._defaults = {"model": settings.model, "priority": LOW_PRIORITY}
        self._defaults |= {name: given[name] for name in _PER_REQUEST if name in given}
        try:
            cards = {card["id"]: card for card in asyncio.run(self._send("GET", "/v1/models"))["data"]}
        except (*_OUTAGES, ApiError, KeyError, ValueError) as error:
            raise StartupError(f"{self._url} does not list its models: {error or type(error).__name__}") from None
        if settings.model not in cards:
            raise StartupError(f"{self._url} does not serve {settings.model}. Name one of {', '.join(cards)}.")
        self.card, self._models = cards[settings.model], list(cards)

    async def post(self, url: str, body: Body) -> Body:
        try:
            return await _RETRY.call_async(lambda: self._send("POST", url, self._defaults | body))
        except _OUTAGES as error:
            raise EngineDeadError(f"{self._url} has stopped answering: {error or type(error).__name__}") from None

    async def _send(self, method: str, path: str, body: Body | None = None) -> Body:
        options: Body = {"json": body, "headers": self._headers, "timeout": _TIMEOUT, "allow_redirects": False}
        async with aiohttp.request(method, self._url + path, **options) as response:
            if (status := response.status) in (401, 403):
                raise EngineDeadError(f"{self._url} refuses the job. Give its key in VL_SERVE_API_KEY or --api-key.")
            if status != 500 and is_transient_status(status):
                response.raise_for_status()
            answer = await response.json() if status == 200 or response.content_type == "application/json" else {}
        if status == 200:
            return answer
        error = answer["error"] if isinstance(answer.get("error"), dict) else {"message": f"The status was {status}."}
        is_gone = status == 404 and body and body["model"] in self._models  # since the job began: no request's fault
        raise ApiError(503 if is_gone else status, error["message"], param=error.get("param"), code=error.get("code"))
