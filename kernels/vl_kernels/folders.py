"""Where the kernels keep what a later start can reuse."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "vl-serve", name)
