"""Tells checkpoints apart in milliseconds, where reading all of their weights would take minutes."""

import hashlib
import os
from pathlib import Path

from vl_engine.checkpoints.checkpoint import Checkpoint, is_remote
from vl_engine.config.settings import EngineSettings

_SUFFIXES = (".json", ".jinja", ".safetensors", ".bin")
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of each file


def checkpoint_fingerprint(settings: EngineSettings) -> str:
    """Of a folder's content, so that a model may be moved but not retrained in place; or of a download's revision."""
    checkpoint = Checkpoint.from_settings(settings)
    if is_remote(settings.model):
        own = hashlib.sha256(str(checkpoint.revision).encode()).hexdigest()[:16]
    else:
        own = _folder_digest(checkpoint.adapter.folder if checkpoint.adapter else checkpoint.folder)
    if not checkpoint.adapter:
        return own
    base = (
        checkpoint.folder.name if is_remote(checkpoint.adapter.config.base or "") else _folder_digest(checkpoint.folder)
    )
    return hashlib.sha256(f"{own} {base}".encode()).hexdigest()[:16]


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES and path.is_file()):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()[:16]
