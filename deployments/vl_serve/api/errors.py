"""How a failure reaches a client: a status and OpenAI's error object."""

import logging

from starlette.requests import ClientDisconnect

from vl_engine.errors import EngineDeadError, EngineError, RequestError
from vl_serve.api.shapes import ErrorResponse
from vl_serve.fleet.backend import OverloadedError, UnavailableError

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for a client that closed the connection

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 2000  # characters; a message may quote the request


class ApiError(Exception):
    """A failure with its HTTP status. The message is shown to the client."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.param, self.code, self.headers = status, param and param[:200], code, headers or {}

    def body(self) -> ErrorResponse:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def status_of(error: BaseException) -> int:
    match error:
        case ApiError():
            return error.status
        case RequestError():
            return 400
        case OverloadedError():
            return 429
        case UnavailableError() | EngineDeadError():
            return 503
        case ClientDisconnect():
            return CLIENT_LEFT
    return 500 if isinstance(error, Exception) else CLIENT_LEFT  # the task was cancelled


def as_api_error(error: Exception) -> ApiError:
    """Only messages that were written for users pass through. Anything else is logged, and the client told no more."""
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), param=error.param)
        case OverloadedError():
            return ApiError(429, str(error), code=error.code, headers={"retry-after": str(error.retry_after_s)})
        case EngineDeadError():
            logger.error("The engine stopped: %s", error)
            return ApiError(503, "The engine has stopped. The server's log has the cause.")
        case EngineError():
            return ApiError(status_of(error), str(error))
    logger.error("A request failed unexpectedly.", exc_info=error)
    return ApiError(500, "The server failed unexpectedly. Its log has the cause.")
