"""Reads what a processor saves in a folder: its chat templates, image settings and added tokens."""

import json
import os
from pathlib import Path
from typing import Any

from vl_engine.errors import StartupError


def read_json(path: Path) -> dict[str, Any]:
    """The content of one of a checkpoint's files, or an empty mapping if it has no such file."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise StartupError(f"The checkpoint's {path.name} is not valid JSON: {error}") from None


def added_tokens(folder: Path) -> dict[str, int]:
    """The ids of the tokens that a tokenizer adds to its vocabulary. Its large file is read only if need be."""
    if listed := read_json(folder / "tokenizer_config.json").get("added_tokens_decoder"):
        return {token["content"]: int(token_id) for token_id, token in listed.items()}
    return {token["content"]: token["id"] for token in read_json(folder / "tokenizer.json").get("added_tokens", ())}


def processor_configs(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the image processor and of the video processor. Either may be empty."""
    parts = read_json(folder / "processor_config.json")
    image = parts.get("image_processor") or read_json(folder / "preprocessor_config.json")
    return image, parts.get("video_processor") or read_json(folder / "video_preprocessor_config.json")


def stored_templates(folder: Path) -> list[str]:
    """The first is the one to use: the processor's comes before the tokenizer's, which may know no images."""
    jinja = folder / "chat_template.jinja"
    found = [
        read_json(folder / "chat_template.json").get("chat_template"),
        jinja.read_text("utf-8-sig") if jinja.is_file() else None,
        *(read_json(folder / f"{part}_config.json").get("chat_template") for part in ("processor", "tokenizer")),
    ]
    named = [
        {entry["name"]: entry["template"] for entry in each}.get("default") if isinstance(each, list) else each
        for each in found
    ]
    return list(filter(None, named))


def given_template(value: str) -> str:
    """The source that the chat_template setting holds, or names."""
    if not os.path.isfile(path := os.path.expanduser(value)):
        if "{{" not in value and "{%" not in value:
            raise StartupError(f"chat_template is neither a file nor a Jinja template (got {value!r}).")
        return value
    try:
        text = Path(path).read_text("utf-8-sig")
        return json.loads(text)["chat_template"] if path.endswith(".json") else text
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartupError(f"chat_template must be UTF-8 Jinja, or JSON with a chat_template key: {error}") from None
