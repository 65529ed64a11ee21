"""Finds the files of a job: on disk, or in object storage."""

import fnmatch
import functools
import glob
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyarrow.fs import FileSelector, FileType

from vl_engine.errors import StartupError
from vl_serve.batch.storage import STORAGE_RETRY, file_stamp, filesystem_of, is_remote, source_name, split_uri

SUFFIXES = (
    *(".pdf", ".tif", ".tiff", ".jp2", ".j2k", ".jpf", ".jpx"),
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".gif", ".bmp", ".avif", ".heic", ".heif"),
)
_Inode = tuple[int, int]  # with its device
_Rests = frozenset[tuple[str, ...]]  # the parts of a glob that a path has yet to meet; () once it has matched


@dataclass(frozen=True, slots=True)
class SourceFile:
    location: str  # an absolute path, or a URI with any credentials that it was given
    stamp: str  # while it stays the same, so does the content
    folder: str  # the part of its pattern before any wildcard


def find_files(patterns: Iterable[str]) -> tuple[dict[str, SourceFile], list[str]]:
    """The files by their `source_name`, and the names of those whose suffix is not that of a document or an image.

    Each pattern is a file, a folder or a glob. A folder that it names or matches is walked to the bottom. A file that
    is named outright is always taken, and otherwise hidden ones are left out.
    """
    files, skipped = {}, []
    for pattern in (pattern.removeprefix("file://") for pattern in patterns):
        if not (found := list(_list_remote(pattern) if is_remote(pattern) else _list_local(pattern))):
            raise StartupError(f"{source_name(pattern)} holds or matches no file.")
        for file, named in found:
            if named or file.location.lower().endswith(SUFFIXES):
                files[source_name(file.location)] = file
            else:
                skipped.append(source_name(file.location))
    if not files:
        raise StartupError(f"No file has one of the suffixes {', '.join(SUFFIXES)}. The first is {skipped[0]}.")
    return files, skipped


def _glob(parts: list[str], folders_only: bool) -> _Rests:
    if parts[-1:] == ["**"]:
        return frozenset([(*parts[:-1], "*")])
    return frozenset([(*parts, "*") if parts and folders_only else tuple(parts)])


def _after(rests: _Rests, name: str) -> _Rests:
    """Everything below a matching folder matches too, and *.pdf also matches what a scanner saved as .PDF."""
    if () in rests:
        return frozenset([()])
    stem, suffix = os.path.splitext(name)
    left: set[tuple[str, ...]] = set()
    for rest in rests:
        if rest[0] == "**":  # it may stand for no folder
            left |= {rest, *_after(frozenset([rest[1:]]), name)}
        elif any(fnmatch.fnmatchcase(each, rest[0]) for each in (name, stem + suffix.lower())):
            left.add(rest[1:])
    return frozenset(left)


def _list_local(pattern: str) -> Iterator[tuple[SourceFile, bool]]:
    """Each file, and whether it counts whatever its suffix. A name that exists is no glob, whatever it holds."""
    root, rest = os.path.abspath(os.path.expanduser(pattern)), list[str]()
    while not os.path.lexists(root):
        root, name = os.path.split(root)
        rest.insert(0, name)
    walked: set[tuple[_Inode, _Rests]] = set()
    given: set[tuple[Any, str]] = set()  # with its folder's inode, so that a link to a folder repeats no file

    def walk(path: str, left: _Rests, above: tuple[_Inode, ...]) -> Iterator[tuple[SourceFile, bool]]:
        """A folder or a link that cannot be read is given as a file, so that it gets an error record."""
        is_folder, place = os.path.isdir(path), (above[-1:], os.path.basename(path))
        if not (left if is_folder else () in left and place not in given):
            return
        given.add(place)
        try:
            status = os.stat(path)
            if not is_folder:
                yield SourceFile(path, file_stamp(status), root), not above
                return
            inode = status.st_dev, status.st_ino
            if inode in above or (inode, left) in walked:  # through a link
                return
            walked.add((inode, left))
            below = sorted(name for name in os.listdir(path) if not name.startswith("."))
        except OSError:
            yield SourceFile(path, "", root), is_folder or not above
            return
        for name in below:
            yield from walk(os.path.join(path, name), _after(left, name), (*above, inode))

    return walk(root, _glob(rest, pattern.endswith("/")), ())


def _list_remote(pattern: str) -> Iterator[tuple[SourceFile, bool]]:
    filesystem, path = filesystem_of(pattern)
    whole = STORAGE_RETRY.call(lambda: filesystem.get_file_info(path))
    parts = path.split("/")
    magic = [index for index, part in enumerate(parts) if glob.has_magic(part) and whole.type == FileType.NotFound]
    fixed = min(magic, default=len(parts))
    selector = FileSelector("/".join(parts[:fixed]), allow_not_found=True, recursive=True)
    entries = [whole] if whole.is_file else STORAGE_RETRY.call(lambda: filesystem.get_file_info(selector))
    # Times here count whole seconds. Once the newest file's second is over, any further change shows in its stamp.
    time.sleep(min(max([0, *((each.mtime_ns or 0) / 1e9 + 1 - time.time() for each in entries)]), 1))
    root, glob_below = split_uri(pattern)[0], _glob(parts[fixed:], pattern.endswith("/"))
    folder = "/".join([root, *parts[1:fixed]])
    for entry in sorted(entries, key=lambda entry: entry.path):
        names = entry.path.split("/")
        hidden = any(name.startswith(".") for name in names[fixed:])
        if entry.is_file and not hidden and () in functools.reduce(_after, names[fixed:], glob_below):
            yield SourceFile("/".join([root, *names[1:]]), f"{entry.size}-{entry.mtime_ns}", folder), whole.is_file
