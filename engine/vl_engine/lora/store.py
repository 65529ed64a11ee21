"""Checks adapters and keeps a snapshot of each. torch is imported only when the first is added."""

import dataclasses
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vl_engine.checkpoints.checkpoint import Checkpoint, is_remote, local_folder
from vl_engine.checkpoints.peft_format.config import CONFIG_FILE, SIDE_FILES, WEIGHT_FILES, AdapterConfig, AdapterError
from vl_engine.checkpoints.remote.hub import HubFiles
from vl_engine.checkpoints.remote.s3 import S3Files
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError, StartupError
from vl_engine.lora.compatibility import PROCESSOR_FILES, check_base, check_processor
from vl_engine.protocol.adapter import Adapter

ALL_FILES = (CONFIG_FILE, *WEIGHT_FILES, *SIDE_FILES, *PROCESSOR_FILES)
_RETRY_S = 20.0
_LEAST_RANK = 16  # which the kernels pad to anyway
_SLOTS_IF_UNLISTED, _MOST_SLOTS = 4, 16


class AdapterStore:
    """Thread-safe, and its methods block. The snapshots lie in a temporary folder until `close`, or in `folder`."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, folder: Path | None = None) -> None:
        self._checkpoint, self._settings = checkpoint, with_adapter_defaults(settings)
        self._temporary = tempfile.TemporaryDirectory(prefix="vl-serve-adapters-", dir=folder)
        self._folder = folder or Path(self._temporary.name)
        self._holders: Counter[str] = Counter()  # by file: several names may have one content
        self._lock = threading.RLock()  # a finalizer may call `remove` at any moment

    def add(self, name: str, source: str) -> Adapter:
        """Reads a folder, a hub id or an S3 folder. Raises RequestError, with the cause, if it cannot be served."""
        check_adapter(name, 0, self._settings)
        with _refusing(name, RequestError):
            return self._add(name, source)

    def add_listed(self) -> list[Adapter]:
        """Those of `lora_modules`. Raises StartupError."""
        try:
            return [self.add(name, source) for name, source in self._settings.lora_modules.items()]
        except RequestError as error:
            raise StartupError(str(error)) from None

    def remove(self, adapter: Adapter) -> None:
        """Undoes one `add`. No request may need the adapter any longer."""
        with self._lock:
            self._holders[adapter.file] -= 1
            if self._holders[adapter.file] <= 0:
                del self._holders[adapter.file]
                Path(adapter.file).unlink(missing_ok=True)

    def close(self) -> None:
        self._temporary.cleanup()

    def _add(self, name: str, source: str) -> Adapter:
        from vl_engine.checkpoints.loader import plain_model
        from vl_engine.checkpoints.peft_format.weights import read_adapter
        from vl_engine.lora.saved_tables import drop_unchanged_tables
        from vl_engine.lora.snapshot import AdapterSnapshot

        # The rank comes first: an adapter far above the limit may have gigabytes.
        config = AdapterConfig.read(adapter_folder(source, self._settings, (CONFIG_FILE,)))
        check_adapter(name, config.highest_rank, self._settings)
        folder, base = adapter_folder(source, self._settings), plain_model(self._checkpoint.config)
        config = AdapterConfig.read(folder)  # of the revision that the weights are of
        check_base(config, self._checkpoint, self._settings)
        check_processor(folder, self._checkpoint, self._settings)
        weights = read_adapter(folder, config, self._checkpoint.family, base)
        drop_unchanged_tables(weights, self._checkpoint, dummy=self._settings.load_format == "dummy")
        snapshot = AdapterSnapshot.of(weights, base)
        check_adapter(name, snapshot.rank, self._settings)
        digest = snapshot.digest()
        path = Path(self._folder, f"{digest.hex()}.safetensors")
        with self._lock:
            if not path.exists():
                snapshot.save(unfinished := Path(self._temporary.name, "unfinished"))
                unfinished.replace(path)
            self._holders[str(path)] += 1
        return Adapter(
            name, str(path), digest, snapshot.digest(base.vision.tensors()), snapshot.rank, path.stat().st_size
        )


def check_adapter(name: str, rank: int, settings: EngineSettings) -> None:
    """Refuses one that an engine has no slot for. The settings' defaults have been decided."""
    if not settings.serves_adapters:
        raise RequestError(f"The adapter {name!r} needs an engine that was started with enable_lora.")
    if rank > (most := settings.max_lora_rank or 0):
        raise RequestError(f"The adapter {name!r} has rank {rank}, and max_lora_rank is {most}. Raise that setting.")


def with_adapter_defaults(settings: EngineSettings) -> EngineSettings:
    """Decides the sizes that the listed adapters need. It reads their configs only if the rank is undecided."""
    if not settings.serves_adapters:
        return settings
    ranks = [_LEAST_RANK]
    for name, source in {} if settings.max_lora_rank else settings.lora_modules.items():
        with _refusing(name, StartupError):
            ranks.append(AdapterConfig.read(adapter_folder(source, settings, (CONFIG_FILE,))).highest_rank)
    slots = settings.max_loras or min(len(settings.lora_modules), _MOST_SLOTS) or _SLOTS_IF_UNLISTED
    return dataclasses.replace(
        settings,
        max_loras=slots,
        max_lora_rank=settings.max_lora_rank or max(ranks),
        max_cpu_loras=settings.max_cpu_loras or 2 * slots,
    )


def adapter_folder(source: str, settings: EngineSettings, files: tuple[str, ...] = ALL_FILES) -> Path:
    """Where the adapter is on this machine, after downloading these files if it is remote."""
    if is_remote(source):
        remote = S3Files if source.lower().startswith("s3://") else HubFiles
        # A listed adapter is as needed as the model. For any other, a caller is waiting.
        retry_s = settings.download_retry_s if source in settings.lora_modules.values() else None
        return remote(source, None, settings.download_dir, retry_s or _RETRY_S).fetch(files)
    if not (folder := local_folder(source)).is_dir():
        raise AdapterError(f"is not at {source}, which is no folder")
    return folder


@contextmanager
def _refusing(name: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise kind(str(error.naming(name))) from None
    except StartupError as error:
        raise kind(f"The adapter {name!r} could not be read: {error}") from None
