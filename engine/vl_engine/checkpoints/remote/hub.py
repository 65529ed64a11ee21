"""A checkpoint on the Hugging Face hub."""

import errno
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from vl_engine.errors import StartupError
from vl_engine.retry import Retry, is_transient_status

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


def is_offline() -> bool:
    """Whether HF_HUB_OFFLINE confines the hub's client to its cache."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


class HubFiles:
    """The first `fetch` resolves the revision to a commit, and later ones keep to that."""

    def __init__(self, hub_id: str, revision: str | None, cache: str | None, retry_s: float) -> None:
        self._hub_id, self._revision, self._cache = hub_id, revision, cache
        self._retry = Retry(f"download {hub_id}", _is_transient, retry_s, progress=self._cached_files)

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Downloads the matching files that the cache lacks, and returns their folder."""
        from huggingface_hub import snapshot_download

        download = partial(snapshot_download, self._hub_id, revision=self._revision, cache_dir=self._cache)
        try:
            folder = Path(self._retry.call(lambda: download(allow_patterns=list(patterns))))
        except Exception as error:  # its HTTP client and its native downloader each raise classes of their own
            if code := _disk_error(error):
                advice = f"{os.strerror(code)}. download_dir moves that folder."
                raise StartupError(f"Cannot keep {self._hub_id} in {self._folder().parent}: {advice}") from None
            message = f"{self._hub_id} is not a folder, and the model hub did not supply it: {error}"
            raise StartupError(message) from None
        self._revision = folder.name
        return folder

    def _folder(self) -> Path:
        """The model's folder in the hub's cache."""
        from huggingface_hub import constants

        name = "--".join(("models", *self._hub_id.split("/")))
        return Path(self._cache or constants.HF_HUB_CACHE, name).expanduser()

    def _cached_files(self) -> int:
        """A file appears in a snapshot only once it is whole."""
        return sum(len(files) for _, _, files in os.walk(self._folder() / "snapshots"))


def _disk_error(error: BaseException) -> int | None:
    """The errno, if the cache cannot be written. hf_xet gives it only in its message, as Rust prints it."""
    found = re.search(r"\(os error (\d+)\)", str(error))
    code = int(found[1]) if found else getattr(error, "errno", None)
    return code if code in _DISK_ERRORS else None


def _is_transient(error: BaseException) -> bool:
    """The hub's client wraps what went wrong in an error about its cache, so the causes are examined too."""
    if (response := getattr(error, "response", None)) is not None:
        return is_transient_status(response.status_code)
    if is_offline() or isinstance(error, ValueError | TypeError) or _disk_error(error):
        return False
    return _is_transient(error.__cause__) if error.__cause__ else True
