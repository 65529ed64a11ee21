"""A checkpoint in S3, or in a store that speaks its protocol. boto3 finds the credentials and the endpoint."""

import contextlib
import fcntl
import fnmatch
import hashlib
import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from vl_engine.errors import StartupError
from vl_engine.retry import Retry, is_transient_status

CONNECTIONS = 32  # one carries under 100 MB/s
RANGE_BYTES = 32 * 2**20
_ATTEMPTS_PER_RANGE = 50  # at reading a body that breaks off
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
        self._url, self._revision, self._retry = url, revision, Retry(f"download {url}", _is_transient, retry_s)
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
        with _locked(folder / f"{_LISTING}.lock"):
            (unfinished := folder / f"{_LISTING}.partial").write_text(json.dumps(objects))
            _publish(unfinished)
        return folder, objects

    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        config = Config(
            max_pool_connections=CONNECTIONS,
            connect_timeout=_TIMEOUT_S,
            read_timeout=_TIMEOUT_S,
            retries={"total_max_attempts": 1},  # boto3's own are bounded by their number, not by time
        )
        try:
            return boto3.Session().client("s3", config=config)
        except Exception as error:  # such as an unknown profile, or an endpoint that is no URL
            raise StartupError(f"Cannot read {self._url}: {error}") from None

    def _list(self) -> list[S3Object]:
        client, listed = self._client(), []
        request = {"Bucket": self._bucket, "Prefix": self._prefix, "Delimiter": "/"}
        while True:
            with self._explaining_errors():
                page = self._retry.call(partial(client.list_objects_v2, **request))
            listed += page.get("Contents", ())
            if not page.get("IsTruncated"):
                objects = (S3Object(entry["Key"].rpartition("/")[2], entry["Size"], entry["ETag"]) for entry in listed)
                return sorted(each for each in objects if each.name.endswith(_SUFFIXES))
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _download(self, objects: Sequence[S3Object], folder: Path) -> None:
        from s3transfer.manager import TransferConfig, TransferManager

        for file in folder.iterdir():  # a process that was killed leaves s3transfer's temporary files
            if any(file.name.startswith(f"{each.name}.partial.") for each in objects):
                file.unlink()
        client, stopped, total = self._client(), threading.Event(), sum(each.size for each in objects)
        get_object = client.get_object

        def get_through_outages(**request: Any) -> Any:
            """s3transfer asks again only for a body that broke off."""
            retry = replace(self._retry, is_transient=lambda error: _is_transient(error) and not stopped.is_set())
            return retry.call(partial(get_object, **request), stopped.wait)

        client.get_object = get_through_outages
        config = TransferConfig(
            multipart_threshold=1,  # only ranged reads carry the ETag
            multipart_chunksize=RANGE_BYTES,
            max_request_concurrency=CONNECTIONS,
            num_download_attempts=_ATTEMPTS_PER_RANGE,
        )
        with (
            tqdm(total=total, desc="Downloading", unit="B", unit_scale=True, delay=1, mininterval=1) as bar,
            self._explaining_errors(),
            TransferManager(client, config) as manager,
        ):
            try:
                paths = {each: folder / f"{each.name}.partial" for each in objects}
                downloads = [
                    manager.download(
                        self._bucket, self._prefix + each.name, str(path), subscribers=[_TransferSubscriber(each, bar)]
                    )
                    for each, path in paths.items()
                ]
                for (each, path), download in zip(paths.items(), downloads, strict=True):
                    download.result()
                    if path.stat().st_size != each.size:
                        raise StartupError(f"The store that holds {self._url} does not answer ranged reads.")
                    _publish(path)
            finally:
                stopped.set()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
        from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
        from urllib3.exceptions import HTTPError

        try:
            yield
        except S3DownloadFailedError:  # the ETag did not match
            raise self._changed() from None
        except (BotoCoreError, ClientError, HTTPError, RetriesExceededError) as error:
            advice = ""
            if isinstance(error, NoCredentialsError):
                advice = ". Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            elif isinstance(error, ClientError):
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status == 412 or error.response["Error"].get("Code") == "NoSuchKey":
                    raise self._changed() from None
                advice = " Reading it takes s3:ListBucket and s3:GetObject." if status == 403 else ""
            raise StartupError(f"Cannot read {self._url}: {getattr(error, 'last_exception', error)}{advice}") from None

    def _changed(self) -> StartupError:
        return StartupError(
            f"The files in {self._url} have changed since the model was first opened. "
            "Put each version in a folder of its own, and start again."
        )


class _TransferSubscriber:
    """Gives s3transfer what the listing said of a file, and takes its progress."""

    def __init__(self, source: S3Object, bar: tqdm) -> None:
        self._source, self._bar = source, bar

    def on_queued(self, future: Any) -> None:
        future.meta.provide_transfer_size(self._source.size)
        future.meta.provide_object_etag(self._source.etag)

    def on_progress(self, future: Any, bytes_transferred: int) -> None:
        self._bar.update(bytes_transferred)


def _is_transient(error: Exception) -> bool:
    from botocore import exceptions
    from urllib3.exceptions import HTTPError

    if isinstance(error, exceptions.ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        return is_transient_status(status) or error.response["Error"].get("Code") == "RequestTimeout"
    broken = exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError | HTTPError
    return isinstance(error, broken | exceptions.CredentialRetrievalError)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_REVISION_DIGITS]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _publish(unfinished: Path) -> None:
    """A file gets its name only once it is whole on the disk. The caller holds a lock."""
    with unfinished.open("rb") as file:
        os.fsync(file)
    unfinished.replace(unfinished.with_suffix(""))
