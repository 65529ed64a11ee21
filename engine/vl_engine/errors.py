"""The ways in which start-up and requests fail. Every message is meant for the user to read."""

from vl_engine.credentials import without_credentials


class StartupError(ValueError):
    """The settings or the checkpoint cannot work."""

    def __init__(self, *texts: str) -> None:
        super().__init__(*map(without_credentials, texts))  # it may quote the model's URI


class RequestError(ValueError):
    """The request is at fault, and would fail again. `param` names the field to change."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLargeError(RequestError):
    """The prompt as a whole is past a limit on tokens, images or bytes, so a shorter conversation might pass."""


class EngineError(RuntimeError):
    """The engine could not answer a valid request. Other requests go on."""


class EngineDeadError(EngineError):
    """The engine has stopped or stalled, and will answer nothing more."""
