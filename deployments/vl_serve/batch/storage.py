"""Reads and writes whole files, on disk or in object storage."""

import errno
import functools
import glob
import os
import posixpath
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote

from pyarrow import ArrowException, fs

from vl_engine.credentials import USER_INFO, without_credentials
from vl_engine.retry import Retry

_REFUSALS = re.compile("ACCESS_DENIED|ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET|status (301|40[0-4])")


def _is_outage(error: Exception) -> bool:
    """pyarrow gives a failure of object storage no errno, and names its cause only in words."""
    return isinstance(error, OSError) and error.errno is None and not _REFUSALS.search(str(error))


STORAGE_RETRY = Retry("reach the storage", _is_outage, seconds=120, longest_pause_s=10)


def is_remote(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]+://", location))


def source_name(location: str) -> str:
    """As a record gives it: without credentials, and in UTF-8, which a file's name need not be."""
    location = without_credentials(location) if is_remote(location) else location
    return os.fsencode(location).decode(errors="backslashreplace")


def split_uri(uri: str) -> tuple[str, str]:
    """The URI of the bucket, as pyarrow takes it, and the rest. A secret in it may be percent-encoded or not."""
    scheme, _, rest = uri.partition("://")
    credentials = found[0] if (found := re.match(USER_INFO, rest)) else ""
    bucket, _, key = rest.removeprefix(credentials).partition("/")
    encoded = credentials and f"{quote(unquote(credentials[:-1]), ':')}@"
    return f"{scheme.lower()}://{encoded}{quote(bucket, '@:')}", key


_open_bucket = functools.cache(fs.FileSystem.from_uri)  # which may ask for its region


def filesystem_of(uri: str) -> tuple[fs.FileSystem, str]:
    """The filesystem, and the path within it. After the bucket a URI is taken as written, spaces and all."""
    root, key = split_uri(uri)
    try:
        filesystem, top = _open_bucket(root)
    except ArrowException as error:
        raise OSError(without_credentials(f"{uri} cannot be opened: {error}")) from None
    return filesystem, posixpath.join(top, key).rstrip("/")


def file_stamp(status: os.stat_result) -> str:
    """While it stays the same, the file is not read again. No copying tool can preserve the ctime."""
    return f"{status.st_size}-{status.st_ctime_ns}"


class LocalCopy:
    """A file on this machine's disk. That of a remote one is temporary, and lasts as long as this object."""

    def __init__(self, location: str) -> None:
        if is_remote(location):
            descriptor, name = tempfile.mkstemp(prefix="vl-serve-")
            os.close(descriptor)
            self.path = Path(name)
            weakref.finalize(self, self.path.unlink, missing_ok=True)
            STORAGE_RETRY.call(functools.partial(self._download, *filesystem_of(location)))
        else:
            self.path = Path(location)
            if not self.path.is_file():  # opening a pipe would wait for ever
                os.listdir(location)  # raises the cause
                raise IsADirectoryError(errno.EISDIR, "")

    def _download(self, filesystem: fs.FileSystem, path: str) -> None:
        with self.path.open("wb") as file, filesystem.open_input_stream(path, compression=None) as stream:
            shutil.copyfileobj(stream, file, 2**24)


def replace_file(path: Path, chunks: Iterable[bytes], scratch: Path) -> None:
    """A kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch.open("wb") as file:
        if path.exists():
            shutil.copymode(path, scratch)
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)


class Folder:
    """A file appears whole or not at all, unless a signal interrupts `write`: pyarrow then commits what it has."""

    def __init__(self, location: str, scratch: str = ".part.new") -> None:
        self.name, self.is_remote, self._scratch = source_name(location), is_remote(location), scratch
        local = fs.LocalFileSystem(), os.path.abspath(location)
        self._filesystem, self.path = filesystem_of(location) if self.is_remote else local

    def is_file(self, name: str = "") -> bool:
        return STORAGE_RETRY.call(lambda: self._filesystem.get_file_info(f"{self.path}/{name}".rstrip("/"))).is_file

    def names(self, recursive: bool = False) -> set[str]:
        if not self.is_remote:  # pyarrow cannot list a name that is not UTF-8
            return set(glob.iglob("**", root_dir=self.path, recursive=recursive, include_hidden=True))
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        entries = STORAGE_RETRY.call(lambda: self._filesystem.get_file_info(selector))
        return {posixpath.relpath(entry.path, self.path) for entry in entries}

    def read(self, name: str) -> bytes:
        return STORAGE_RETRY.call(lambda: self._filesystem.open_input_stream(f"{self.path}/{name}").read())

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        if not self.is_remote:
            return replace_file(Path(self.path, name), chunks, Path(self.path, self._scratch))

        def upload() -> None:
            file.seek(0)
            with self._filesystem.open_output_stream(f"{self.path}/{name}") as stream:
                shutil.copyfileobj(file, stream, 2**24)

        with tempfile.TemporaryFile() as file:
            file.writelines(chunks)
            STORAGE_RETRY.call(upload)

    def remove(self, name: str) -> None:
        """An attempt that failed may have removed it."""
        STORAGE_RETRY.call(lambda: self.is_file(name) and self._filesystem.delete_file(f"{self.path}/{name}"))
