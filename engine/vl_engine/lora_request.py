"""`LoRARequest`, and the adapters that an `LLM` has opened."""

import dataclasses
import os
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError
from vl_engine.lora.store import ALL_FILES, AdapterStore
from vl_engine.protocol.adapter import Adapter

_REMEMBERED = 64  # adapters, each with a snapshot on disk


@dataclass(frozen=True)
class LoRARequest:
    """An adapter for `LLM.generate` or `LLM.chat`. It is known by its content: the name and the id are labels."""

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""  # a folder or a hub id; if empty, the name is one of `lora_modules`
    base_model_name: str | None = None
    load_inplace: bool = False  # unused: a folder whose files have changed is always read again


class OpenAdapters:
    """Thread-safe. An adapter is read when it is first asked for, and again after its files have changed."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        self._store, self._listed = AdapterStore(checkpoint, settings), settings.lora_modules
        # By source, with the state of its files, and with the cause if it was refused. The most recently used last.
        self._latest: dict[str, tuple[object, Adapter | str]] = {}
        self._lock = threading.Lock()
        for adapter in self._store.add_listed():
            source = self._listed[adapter.name]
            self._keep(source, _state_of(source), adapter)

    def get(self, request: Any) -> Adapter:
        """Takes our `LoRARequest`, or vLLM's."""
        if not hasattr(request, "lora_name"):
            raise RequestError(
                "lora_request must be a LoRARequest, or a list with one for each prompt.", "lora_request"
            )
        if not (source := os.fspath(request.lora_path or self._listed.get(request.lora_name, ""))):
            raise RequestError(f"The adapter {request.lora_name!r} needs a lora_path.", "lora_request")
        with self._lock:
            state, (known, result) = _state_of(source), self._latest.pop(source, (None, ""))
            if known == state:
                self._latest[source] = state, result
            else:
                try:
                    self._keep(source, state, result := self._store.add(request.lora_name, source))
                except RequestError as error:
                    self._latest[source] = state, (result := str(error))
            if len(self._latest) > _REMEMBERED + len(self._listed):
                del self._latest[next(iter(self._latest))]
        if isinstance(result, str):
            raise RequestError(result, "lora_request")
        return result

    def forget_refusals(self) -> None:
        """So that a download which failed is tried again, once for each call and not for each prompt."""
        with self._lock:
            self._latest = {source: each for source, each in self._latest.items() if isinstance(each[1], Adapter)}

    def close(self) -> None:
        self._store.close()

    def _keep(self, source: str, state: object, adapter: Adapter) -> None:
        """An older version's snapshot is deleted once no prompt refers to it."""
        self._latest[source] = state, adapter
        weakref.finalize(adapter, self._store.remove, dataclasses.replace(adapter))


def _state_of(source: str) -> object:
    """Of a hub id it is always the same."""
    files = (path for name in ALL_FILES if (path := Path(source, name).expanduser()).is_file())
    return [(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in files]
