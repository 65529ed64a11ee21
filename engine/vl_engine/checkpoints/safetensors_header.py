"""What a safetensors file says that it holds. It imports no torch."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit


def tensor_names(path: Path) -> list[str]:
    """Empty if the file is missing or damaged, which loading it reports."""
    try:
        with safe_open(path, "numpy") as file:
            return file.keys()
    except (OSError, SafetensorError):
        return []


def first_cut_tensor(path: Path) -> str | None:
    """The first one that ends after the file does. `safe_open` refuses such a file without naming it."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length)) if length <= _LONGEST_HEADER else {}
        header.pop("__metadata__", None)
        data_bytes = path.stat().st_size - _LENGTH_BYTES - length
        ends = ((entry["data_offsets"][1], name) for name, entry in header.items())
        return min(each for each in ends if each[0] > data_bytes)[1]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
