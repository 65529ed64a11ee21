"""Records in each result the model, settings and files that it was made with, so that a later run sees changes."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vl_engine.checkpoints.checkpoint import Checkpoint, is_remote
from vl_engine.config.media_kwargs import with_size_as_areas
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media.sources import local_file, scheme_of

# The settings that change an answer by more than rounding. The others change speed, or what is refused.
_SETTINGS = (
    "chat_template",
    "dtype",
    "enable_reasoning",
    "generation_config",
    "hf_overrides",
    "kv_cache_dtype",
    "load_format",
    "max_model_len",
    "max_video_frames",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "override_generation_config",
    "quantization",
    "repetition_detection",
    "seed",
    "structured_outputs_config",
)
_TEXTS = ("adapter", "chat_template", "prompt", "schema", "system_prompt")  # recorded by their hash
_MEDIA_KEYS = ("url", "image", "image_url", "video", "video_url", "file", "file_url", "path")
# A video is scaled to fit the context, and a truncated prompt is cut to fit it.
_FITTED_KEYS = ("video", "video_url", "truncate_prompt_tokens")
_CHECKPOINT_SUFFIXES = (".json", ".jinja", ".safetensors", ".bin")
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of each of a checkpoint's files; reading all of them would take minutes


@dataclass(frozen=True)
class Differences:
    settings: tuple[str, ...]  # each as a phrase
    files: tuple[str, ...]  # as the request names them

    def __bool__(self) -> bool:
        return bool(self.settings or self.files)


class Provenance:
    """Of the answers that this run gives.

    `job` has a job's own options that change them, such as its prompt, and `adapters` the digest of each that a line
    may name.
    """

    def __init__(
        self, settings: EngineSettings, job: Mapping[str, Any] | None = None, adapters: Mapping[str, str] | None = None
    ) -> None:
        self._model, self._checkpoint = settings.model, _checkpoint_digest(settings)
        self._folder = Path(path).expanduser() if (path := settings.allowed_local_media_path) else None
        self._limit = settings.max_media_bytes
        self._adapters = {name: digest[:16] for name, digest in (adapters or {}).items()}
        declared = {each.name: each.default for each in settings.declarations() if each.name in _SETTINGS}
        changed = {name: value for name in declared if (value := getattr(settings, name)) != declared[name]}
        if kwargs := changed.get("mm_processor_kwargs"):  # so that two spellings of one bound are no change
            changed["mm_processor_kwargs"] = with_size_as_areas(kwargs)
        self._settings = json.loads(json.dumps(changed))  # as it will be read back, with lists for tuples
        if template := settings.chat_template:
            file = os.path.expanduser(template)
            content = Path(file).read_bytes() if os.path.isfile(file) else template.encode()
            self._settings["chat_template"] = _short(hashlib.sha256(content))
        self._job_names = tuple(job or ())
        for name, value in (job or {}).items():
            if value is not None:
                self._settings[name] = _short(hashlib.sha256(value.encode())) if name in _TEXTS else value

    def record(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """It reads the request's files."""
        files = {}
        for location in _media_locations(request):
            with contextlib.suppress(OSError):  # the line fails by itself
                if location not in files and (path := self._path(location)) and path.stat().st_size <= self._limit:
                    files[location] = [file_stamp(path.stat()), _file_digest(path)]
        record: dict[str, Any] = {
            "model": self._model,
            "checkpoint": self._checkpoint,
            "settings": self._settings,
            "files": files,
        }
        name = body.get("model") if isinstance(body := request.get("body"), dict) else None
        if isinstance(name, str) and name in self._adapters:
            record["adapter"] = [name, self._adapters[name]]
        return record | {"fitted_to_context": True} if _is_fitted(request) else record

    def differences(self, record: Mapping[str, Any], cut_short: bool) -> Differences:
        """A limit on length counts only where it shaped the prompt or the answer. A deleted file is no change."""
        settings = []
        counts = {"max_model_len": cut_short or record.get("fitted_to_context"), "max_tokens": cut_short}
        if record["checkpoint"] != self._checkpoint:
            same_name = record["model"] == self._model
            settings.append("the model's files changed" if same_name else f"the model was {record['model']}")
        if (adapter := record.get("adapter")) and self._adapters.get(adapter[0], adapter[1]) != adapter[1]:
            settings.append(f"the adapter {adapter[0]} changed")
        for name in (*_SETTINGS, *self._job_names):
            before, now = record["settings"].get(name), self._settings.get(name)
            if before != now and counts.get(name, True):
                phrase = "changed" if name in _TEXTS else f"was {_shown(before)} and is {_shown(now)}"
                settings.append(f"{name} {phrase}")
        files = [
            location
            for location, (stamp, digest) in record["files"].items()
            if (path := self._path(location)) and file_stamp(path.stat()) != stamp and _file_digest(path) != digest
        ]
        return Differences(tuple(settings), tuple(files))

    def _path(self, location: str) -> Path | None:
        """Only a file that a request may read."""
        if self._folder is None or scheme_of(location) not in ("", "file"):
            return None
        try:
            return local_file(location, self._folder, "")
        except RequestError:
            return None


def _media_locations(value: Any, is_media: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _media_locations(item, key in _MEDIA_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _media_locations(item, is_media)
    elif isinstance(value, str) and is_media:
        yield value


def _is_fitted(value: Any) -> bool:
    if isinstance(value, dict):
        fitted = value.get("truncation") == "auto" or any(value.get(key) for key in _FITTED_KEYS)
        return fitted or any(map(_is_fitted, value.values()))
    return isinstance(value, list) and any(map(_is_fitted, value))


def _checkpoint_digest(settings: EngineSettings) -> str:
    """Of a folder's content, so that a model may be moved but not retrained in place; or of a download's revision."""
    checkpoint = Checkpoint.from_settings(settings)
    if is_remote(settings.model):
        own = _short(hashlib.sha256(str(checkpoint.revision).encode()))
    else:
        own = _folder_digest(checkpoint.adapter.folder if checkpoint.adapter else checkpoint.folder)
    if not checkpoint.adapter:
        return own
    base = (
        checkpoint.folder.name if is_remote(checkpoint.adapter.config.base or "") else _folder_digest(checkpoint.folder)
    )
    return _short(hashlib.sha256(f"{own} {base}".encode()))


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in _CHECKPOINT_SUFFIXES and path.is_file()):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return _short(digest)


def file_stamp(status: os.stat_result) -> str:
    """While it stays the same, the file is not read again. No copying tool can preserve the ctime."""
    return f"{status.st_size}-{status.st_ctime_ns}"


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return _short(hashlib.file_digest(file, "sha256"))


def _short(digest: Any) -> str:
    return digest.hexdigest()[:16]


def _shown(value: Any) -> str:
    return "the default" if value is None else json.dumps(value)
