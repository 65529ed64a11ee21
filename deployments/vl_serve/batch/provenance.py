"""Records in each result the model, settings and files that it was made with, so that a later run sees changes."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vl_engine.checkpoints.fingerprint import checkpoint_fingerprint
from vl_engine.config.media_kwargs import with_size_as_areas
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media.sources import local_file, scheme_of
from vl_engine.inputs.media.video import file_digest
from vl_serve.batch.storage import file_stamp

# The settings that change an answer by more than rounding. The others change speed, or what is refused.
_SETTINGS = (
    *("chat_template", "dtype", "enable_reasoning", "generation_config", "hf_overrides", "kv_cache_dtype"),
    *("load_format", "max_model_len", "max_video_frames", "media_io_kwargs", "mm_processor_kwargs"),
    *("override_generation_config", "quantization", "repetition_detection", "seed", "structured_outputs_config"),
    *("default_chat_template_kwargs", "logprobs_mode", "pooler_config"),
)
_TEXTS = ("adapter", "chat_template", "prompt", "schema", "system_prompt")  # recorded by their hash
_MEDIA_KEYS = ("url", "image", "image_url", "video", "video_url", "file", "file_url", "path")
# A video is scaled to fit the context, and a truncated prompt is cut to fit it.
_FITTED_KEYS = ("video", "video_url", "truncate_prompt_tokens")


class Provenance:
    """Of the answers that this run gives.

    `job` has a job's own options that change them, such as its prompt, and `adapters` the digest of each that a line
    may name. A server's model is known only by its name, `served`. Any of the `flags` may be why an input was refused.
    """

    def __init__(
        self, settings: EngineSettings, job: dict, adapters: dict[str, str], served: str | None = None, flags: str = ""
    ) -> None:
        self._folder = Path(path).expanduser() if (path := settings.allowed_local_media_path) else None
        self._adapters = {name: digest[:16] for name, digest in adapters.items()}
        self._names = (*_SETTINGS, *job)
        values = changed_settings(settings) | {name: value for name, value in job.items() if value is not None}
        if kwargs := values.get("mm_processor_kwargs"):  # so that two spellings of one bound are no change
            values["mm_processor_kwargs"] = with_size_as_areas(kwargs)
        for name in values.keys() & _TEXTS:
            is_file = name == "chat_template" and os.path.isfile(file := os.path.expanduser(values[name]))
            values[name] = _short(Path(file).read_bytes() if is_file else os.fsencode(values[name]))
        self.made_with: dict[str, Any] = {
            "model": served or settings.model,
            "checkpoint": None if served else checkpoint_fingerprint(settings),
            "settings": json.loads(json.dumps(values)),  # as it will be read back, with lists for tuples
            "flags": _short(os.fsencode(flags)),
        }

    def of_line(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """It reads the request's local files. One that is missing is recorded too, so that its arrival is a change."""
        files = {}
        for location in dict.fromkeys(_local_media(request)):
            path = self._path(location)
            files[location] = [file_stamp(path.stat()), file_digest(path)[:8].hex()] if path else [None, None]
        made_with = self.made_with | {"files": files}
        name = body.get("model") if isinstance(body := request.get("body"), dict) else None
        if isinstance(name, str) and name in self._adapters:
            made_with["adapter"] = [name, self._adapters[name]]
        return made_with | {"fitted_to_context": True} if _is_fitted(request) else made_with

    def differences(self, made_with: Mapping[str, Any], with_limits: bool) -> list[str]:
        """Each as a phrase. The limits on length count `with_limits`, and where they shaped the prompt."""
        ours, found = self.made_with, []
        counts = {"max_model_len": with_limits or made_with.get("fitted_to_context"), "max_tokens": with_limits}
        identity = "checkpoint" if ours["checkpoint"] and made_with["checkpoint"] else "model"
        if made_with[identity] != ours[identity]:
            same_name = made_with["model"] == ours["model"]
            found.append("the model's files changed" if same_name else f"the model was {made_with['model']}")
        if (adapter := made_with.get("adapter")) and self._adapters.get(adapter[0], adapter[1]) != adapter[1]:
            found.append(f"the adapter {adapter[0]} changed")
        for name in self._names:
            before, now = made_with["settings"].get(name), ours["settings"].get(name)
            if before != now and counts.get(name, True):
                phrase = "changed" if name in _TEXTS else f"was {_shown(before)} and is {_shown(now)}"
                found.append(f"{name} {phrase}")
        return found

    def files_changed(self, made_with: Mapping[str, Any]) -> bool:
        """Those of a line. A deleted file is no change."""
        return any(
            (path := self._path(name)) and file_stamp(path.stat()) != stamp and file_digest(path)[:8].hex() != digest
            for name, (stamp, digest) in made_with["files"].items()
        )

    def _path(self, location: str) -> Path | None:
        """Only a file that a request may read."""
        try:
            return self._folder and local_file(location, self._folder, "")
        except RequestError:
            return None


def changed_settings(settings: EngineSettings) -> dict[str, Any]:
    """Those that change answers and are not at their default."""
    defaults = {each.name: each.default for each in settings.declarations()}
    return {name: value for name in _SETTINGS if (value := getattr(settings, name)) != defaults[name]}


def _local_media(value: Any, is_media: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _local_media(item, key in _MEDIA_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _local_media(item, is_media)
    elif isinstance(value, str) and is_media and len(value) < 4096 and scheme_of(value) in ("", "file"):
        yield value


def _is_fitted(value: Any) -> bool:
    if isinstance(value, dict):
        fitted = value.get("truncation") == "auto" or any(value.get(key) for key in _FITTED_KEYS)
        return fitted or any(map(_is_fitted, value.values()))
    return isinstance(value, list) and any(map(_is_fitted, value))


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _shown(value: Any) -> str:
    return "the default" if value is None else json.dumps(value)
