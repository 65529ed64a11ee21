"""A checkpoint in S3, or in a store that speaks its protocol. boto3 finds the credentials and the endpoint."""

import contextlib
import fcntl
import fnmatch
import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from vl_engine.checkpoints.remote.retry import Backoff, is_transient_status
from vl_engine.errors import StartupError

CONNECTIONS = 32  # one carries under 100 MB/s
RANGE_BYTES = 32 * 2**20
_READ_BYTES = 2**20
_TIMEOUT_S = 20
_SUFFIXES = (".json", ".jinja", "merges.txt", ".safetensors", ".bin")  # other files may change without a new revision
_LISTING = ".listing"
_REVISION_DIGITS = 16


class S3Object(NamedTuple):
    name: str  # within the checkpoint's folder
    size: int
    etag: str


class S3Files:
    """S3 has no commits, so the revision is a digest of the files' names, sizes and ETags.

    Every read asks for the ETag that was listed. A checkpoint that is overwritten is thus refused, and never mixed.
    """

    def __init__(self, url: str, revision: str | None, cache: str | None, retry_s: float) -> None:
        self._url, self._revision, self._retry_s = url, revision, retry_s
        self._bucket, _, path = url[len("s3://") :].partition("/")
        self._prefix = path.strip("/") and path.strip("/") + "/"
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", self._bucket):
            raise StartupError(f"{url} names no bucket. Write it as s3://bucket/folder.")
        if revision and not re.fullmatch(f"[0-9a-f]{{{_REVISION_DIGITS}}}", revision):
            raise StartupError(f"{url} has no revision {revision!r}: S3 has no branches or tags. Leave revision out.")
        root = Path(cache or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vl-serve")).expanduser()
        self._cache = root / "s3" / self._bucket / _digest(self._prefix)

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Downloads the matching files that the cache lacks, and returns their folder."""
        try:
            folder, objects = self._snapshot
            wanted = [each for each in objects if any(fnmatch.fnmatchcase(each.name, p) for p in patterns)]
            if not all((folder / each.name).exists() for each in wanted):
                with _locked(folder / ".lock"):  # replicas on one node share the cache
                    self._download([each for each in wanted if not (folder / each.name).exists()], folder)
        except OSError as error:
            raise StartupError(
                f"Cannot keep {self._url} in {self._cache}: {error.strerror}. download_dir moves that folder."
            ) from None
        return folder

    @cached_property
    def _snapshot(self) -> tuple[Path, list[S3Object]]:
        """The revision's folder and files. A revision that is cached needs no request."""
        if self._revision and (saved := self._cache / self._revision / _LISTING).is_file():
            return saved.parent, [S3Object(*fields) for fields in json.loads(saved.read_bytes())]
        objects = self._list()
        if not {"config.json", "adapter_config.json"} & {each.name for each in objects}:
            raise StartupError(f"{self._url} has no config.json. Name the folder that holds the checkpoint's files.")
        folder = self._cache / _digest(objects)
        if self._revision not in (None, folder.name):
            raise self._changed()
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder / f"{_LISTING}.lock"), _written(folder / _LISTING) as descriptor:
            os.write(descriptor, json.dumps(objects).encode())
        return folder, objects

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        config = Config(
            max_pool_connections=CONNECTIONS,
            connect_timeout=_TIMEOUT_S,
            read_timeout=_TIMEOUT_S,
            retries={"total_max_attempts": 1},  # boto3's own do not cover a body that breaks off
        )
        try:
            return boto3.Session().client("s3", config=config)
        except Exception as error:  # such as an unknown profile, or an endpoint that is no URL
            raise StartupError(f"Cannot read {self._url}: {error}") from None

    def _list(self) -> list[S3Object]:
        client, backoff, listed = self._client, Backoff(self._url, self._retry_s), []
        request = {"Bucket": self._bucket, "Prefix": self._prefix, "Delimiter": "/"}
        while True:
            try:
                page = client.list_objects_v2(**request)
            except Exception as error:
                time.sleep(self._pause_s(error, backoff))
                continue
            listed += page.get("Contents", ())
            if not page.get("IsTruncated"):
                objects = (S3Object(entry["Key"].rpartition("/")[2], entry["Size"], entry["ETag"]) for entry in listed)
                return sorted(each for each in objects if each.name.endswith(_SUFFIXES))
            request["ContinuationToken"] = page["NextContinuationToken"]
            backoff.reset()

    def _download(self, objects: Sequence[S3Object], folder: Path) -> None:
        client, stopped, total = self._client, threading.Event(), sum(each.size for each in objects)
        with (
            tqdm(total=total, desc="Downloading", unit="B", unit_scale=True, delay=1, mininterval=1) as bar,
            contextlib.ExitStack() as files,
            ThreadPoolExecutor(CONNECTIONS) as pool,
        ):
            try:
                reads = []
                for each in objects:
                    descriptor = files.enter_context(_written(folder / each.name))
                    for start in range(0, each.size, RANGE_BYTES):
                        part = range(start, min(start + RANGE_BYTES, each.size))
                        reads.append(pool.submit(self._read, client, each, part, descriptor, stopped))
                for read in as_completed(reads):
                    bar.update(read.result())
            finally:
                stopped.set()

    def _read(self, client: Any, source: S3Object, part: range, descriptor: int, stopped: threading.Event) -> int:
        """Copies a range of bytes and returns its length. After a dropped connection it goes on where it was."""
        position, backoff = part.start, Backoff(f"{self._url.rstrip('/')}/{source.name}", self._retry_s)
        request = {"Bucket": self._bucket, "Key": self._prefix + source.name, "IfMatch": source.etag}
        while position < part.stop and not stopped.is_set():
            try:
                response = client.get_object(**request, Range=f"bytes={position}-{part.stop - 1}")
                with contextlib.closing(response["Body"]) as body:
                    if response["ContentLength"] != part.stop - position:
                        raise StartupError(f"The store that holds {self._url} does not answer ranged reads.")
                    for data in body.iter_chunks(_READ_BYTES):
                        written = 0
                        while written < len(data):
                            written += os.pwrite(descriptor, data[written:], position + written)
                        position += written
                        backoff.reset()
                        if stopped.is_set():
                            break
            except Exception as error:
                stopped.wait(self._pause_s(error, backoff))
        return len(part)

    def _pause_s(self, error: Exception, backoff: Backoff) -> float:
        """How long to wait before another attempt. Raises if there is to be none."""
        from botocore import exceptions
        from urllib3.exceptions import HTTPError

        advice = ""
        match error:
            case exceptions.ClientError():
                status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
                if status == 412 or code == "NoSuchKey":
                    raise self._changed() from None
                transient = is_transient_status(status) or code == "RequestTimeout"
                advice = " Reading it takes s3:ListBucket and s3:GetObject." if status == 403 else ""
            case exceptions.NoCredentialsError():
                transient, advice = False, ". Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            case (
                exceptions.ConnectionError()
                | exceptions.HTTPClientError()
                | exceptions.IncompleteReadError()
                | exceptions.CredentialRetrievalError()
                | HTTPError()
            ):
                transient = True
            case exceptions.BotoCoreError():
                transient = False
            case _:
                raise error
        if not transient or (pause_s := backoff.next_pause_s(error)) is None:
            raise StartupError(f"Cannot read {self._url}: {error}{advice}") from None
        return pause_s

    def _changed(self) -> StartupError:
        return StartupError(
            f"The files in {self._url} have changed since the model was first opened. "
            "Put each version in a folder of its own, and start again."
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_REVISION_DIGITS]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _written(path: Path) -> Iterator[int]:
    """A descriptor for a file that gets its name only once it is whole. The caller holds a lock."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file.fileno()
            os.fsync(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
