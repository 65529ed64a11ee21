"""Keeps a large download on disk while its request lasts, so that it takes none of a server's memory."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vl_engine.protocol.request import PixelSource

if TYPE_CHECKING:
    from torch import Tensor


class SpilledFile:
    """A temporary file, which is removed when nothing refers to it any more."""

    def __init__(self, start: bytes | bytearray) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="vl-download-")  # noqa: SIM115
        self.path = Path(self._file.name)
        self.append(start)

    def append(self, data: bytes | bytearray) -> None:
        self._file.write(data)
        self._file.flush()

    def read(self) -> bytes:
        return self.path.read_bytes()


@dataclass(frozen=True)
class SpilledSource:
    """A pixel source whose file is read only when an engine asks for it. It unpickles as the source itself."""

    file: SpilledFile
    from_content: Callable[[bytes], PixelSource]

    def load(self) -> "Tensor":
        return self.from_content(self.file.read()).load()

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return self.from_content, (self.file.read(),)
        except OSError as error:
            return _UnreadableSource, (error,)


@dataclass(frozen=True)
class _UnreadableSource:
    """Fails only the requests that need the file. An error while pickling would end a connection that others share."""

    error: OSError

    def load(self) -> "Tensor":
        raise self.error
