"""What a safetensors file says that it holds. It imports no torch, and also reads a file that was cut short."""

import json
from pathlib import Path

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit


def tensor_ends(path: Path) -> dict[str, int]:
    """The offset in the file at which each tensor ends. Empty if the file or its header cannot be read."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length)) if length <= _LONGEST_HEADER else {}
        header.pop("__metadata__", None)
        return {name: _LENGTH_BYTES + length + entry["data_offsets"][1] for name, entry in header.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def first_cut_tensor(path: Path) -> str | None:
    """The first one that ends after the file does."""
    size = path.stat().st_size
    return min(((end, name) for name, end in tensor_ends(path).items() if end > size), default=(0, None))[1]
