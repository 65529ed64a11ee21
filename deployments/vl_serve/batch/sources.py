"""Finds and fetches the files of a job: on disk, or in object storage."""

import errno
import fnmatch
import functools
import glob
import hashlib
import os
import posixpath
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from vl_engine.credentials import USER_INFO, without_credentials
from vl_engine.errors import StartupError
from vl_serve.batch.provenance import file_stamp

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

SUFFIXES = (
    *(".pdf", ".tif", ".tiff"),
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".gif", ".bmp", ".avif", ".heic", ".heif"),
)
_Inode = tuple[int, int]  # with its device
_FILESYSTEMS: dict[str, "tuple[FileSystem, str]"] = {}  # by bucket, since making one may ask for its region


@dataclass(frozen=True, slots=True)
class SourceFile:
    location: str  # an absolute path, or a URI with any credentials that it was given
    stamp: str  # while it stays the same, so does the content


@dataclass
class FoundFiles:
    files: dict[str, SourceFile] = field(default_factory=dict)  # by `source_name`
    skipped: int = 0  # files whose suffix is not that of a document or an image
    first_skipped: str = ""


@dataclass(frozen=True, slots=True)
class _Glob:
    """A glob that is matched against a path one name at a time. Everything below a matching folder matches too."""

    parts: tuple[str, ...]
    places: frozenset[int]  # of the parts that the next name may meet; none if nothing below can match

    @classmethod
    def of(cls, parts: list[str], folders_only: bool) -> "_Glob":
        if parts[-1:] == ["**"]:
            parts = [*parts[:-1], "*"]
        elif parts and folders_only:
            parts = [*parts, "*"]
        return cls._at(tuple(parts), {0})

    @classmethod
    def _at(cls, parts: tuple[str, ...], places: set[int]) -> "_Glob":
        for place, part in enumerate(parts):
            if part == "**" and place in places:  # it may stand for no folder
                places.add(place + 1)
        return cls(parts, frozenset(places))

    @property
    def matched(self) -> bool:
        return len(self.parts) in self.places

    def after(self, name: str) -> "_Glob":
        """*.pdf also matches what a scanner saved as .PDF."""
        if self.matched:
            return self
        stem, suffix = os.path.splitext(name)
        places = set()
        for place in self.places:
            if self.parts[place] == "**":
                places.add(place)
            elif any(fnmatch.fnmatchcase(each, self.parts[place]) for each in (name, stem + suffix.lower())):
                places.add(place + 1)
        return self._at(self.parts, places)


def is_remote(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+]+://", location))


def source_name(location: str) -> str:
    """As a record gives it: without credentials, and in UTF-8, which a file's name need not be."""
    location = without_credentials(location) if is_remote(location) else location
    return os.fsencode(location).decode(errors="backslashreplace")


def filesystem_of(uri: str) -> "tuple[FileSystem, str]":
    """The filesystem, and the path within it. After the bucket a URI is taken as written, spaces and all."""
    from pyarrow import ArrowException, fs

    root, key = _split(uri)
    if root not in _FILESYSTEMS:
        try:
            _FILESYSTEMS[root] = fs.FileSystem.from_uri(root)
        except ArrowException as error:
            raise OSError(without_credentials(f"{uri} cannot be opened: {error}")) from None
    filesystem, top = _FILESYSTEMS[root]
    return filesystem, posixpath.join(top, key).rstrip("/")


def _split(uri: str) -> tuple[str, str]:
    """The URI of the bucket, as pyarrow takes it, and the rest. A secret in it may be percent-encoded or not."""
    scheme, _, rest = uri.partition("://")
    credentials = found[0] if (found := re.match(USER_INFO, rest)) else ""
    bucket, _, key = rest.removeprefix(credentials).partition("/")
    encoded = credentials and f"{quote(unquote(credentials[:-1]), ':')}@"
    return f"{scheme.lower()}://{encoded}{quote(bucket, '@:')}", key


def find_files(patterns: Iterable[str]) -> FoundFiles:
    """Each pattern is a file, a folder or a glob. A folder that it names or matches is walked to the bottom.

    A file that is named outright is always taken. Otherwise hidden ones are left out, and the suffix decides.
    """
    listing = FoundFiles()
    for pattern in patterns:
        pattern = pattern.removeprefix("file://")
        found = False
        for file, named in _list_remote(pattern) if is_remote(pattern) else _list_local(pattern):
            found = True
            if named or file.location.lower().endswith(SUFFIXES):
                listing.files[source_name(file.location)] = file
            else:
                listing.skipped += 1
                listing.first_skipped = listing.first_skipped or source_name(file.location)
        if not found:
            raise StartupError(f"{source_name(pattern)} holds or matches no file.")
    if not listing.files:
        raise StartupError(
            f"No file is a PDF or an image by its suffix; the first is {listing.first_skipped}. "
            f"The suffixes are {', '.join(SUFFIXES)}."
        )
    return listing


class LocalCopy:
    """A file on this machine's disk. That of a remote one is temporary, and lasts as long as this object."""

    def __init__(self, location: str) -> None:
        if is_remote(location):
            filesystem, path = filesystem_of(location)
            descriptor, name = tempfile.mkstemp(prefix="vl-serve-")
            self.path = Path(name)
            weakref.finalize(self, self.path.unlink, missing_ok=True)
            with open(descriptor, "wb") as file, filesystem.open_input_stream(path, compression=None) as stream:
                shutil.copyfileobj(stream, file, 2**24)
        else:
            self.path = Path(location)
            if not self.path.is_file():  # opening a pipe would wait for ever
                os.listdir(location)  # raises the cause
                raise IsADirectoryError(errno.EISDIR, "")

    def sha256(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _list_local(pattern: str) -> Iterator[tuple[SourceFile, bool]]:
    """Each file, and whether it counts whatever its suffix. A name that exists is no glob, whatever it holds."""
    root, rest = os.path.abspath(os.path.expanduser(pattern)), list[str]()
    while not os.path.lexists(root):
        root, name = os.path.split(root)
        rest.insert(0, name)
    glob_below = _Glob.of(rest, pattern.endswith("/"))
    walked: set[tuple[_Inode, _Glob]] = set()
    given: dict[_Inode, set[str]] = {}  # by folder, so that a link to one repeats no file

    def walk(path: str, left: _Glob, above: tuple[_Inode, ...]) -> Iterator[tuple[SourceFile, bool]]:
        """A folder or a link that cannot be read is given as a file, so that it gets an error record."""
        is_folder = os.path.isdir(path)
        if not (left.places if is_folder else left.matched):
            return
        if not is_folder and above:
            if (name := os.path.basename(path)) in (taken := given.setdefault(above[-1], set())):
                return
            taken.add(name)
        try:
            status = os.stat(path)
            if not is_folder:
                yield SourceFile(path, file_stamp(status)), not above
                return
            inode = status.st_dev, status.st_ino
            if inode in above or (inode, left) in walked:  # through a link
                return
            walked.add((inode, left))
            below = sorted(name for name in os.listdir(path) if not name.startswith("."))
        except OSError:
            yield SourceFile(path, ""), is_folder or not above
            return
        for name in below:
            yield from walk(os.path.join(path, name), left.after(name), (*above, inode))

    return walk(root, glob_below, ())


def _list_remote(pattern: str) -> Iterator[tuple[SourceFile, bool]]:
    from pyarrow.fs import FileSelector, FileType

    filesystem, path = filesystem_of(pattern)
    whole = filesystem.get_file_info(path)
    parts = path.split("/")
    magic = [index for index, part in enumerate(parts) if glob.has_magic(part) and whole.type == FileType.NotFound]
    fixed = min(magic, default=len(parts))
    if whole.is_file:
        entries = [whole]
    else:
        entries = filesystem.get_file_info(FileSelector("/".join(parts[:fixed]), allow_not_found=True, recursive=True))
    root, glob_below = _split(pattern)[0], _Glob.of(parts[fixed:], pattern.endswith("/"))
    for entry in sorted(entries, key=lambda entry: entry.path):
        names = entry.path.split("/")
        below = names[fixed:]
        hidden = any(name.startswith(".") for name in below)
        if entry.is_file and not hidden and functools.reduce(_Glob.after, below, glob_below).matched:
            location = "/".join([root, *names[1:]])
            yield SourceFile(location, f"{entry.size}-{entry.mtime_ns}"), whole.is_file
