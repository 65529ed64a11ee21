"""Finds a chat template's source: among a processor's files, or where the chat_template setting says."""

import json
import os
from pathlib import Path

from vl_engine.errors import StartupError
from vl_engine.models.checkpoint import read_json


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
    if not os.path.isfile(path := os.path.expanduser(value)):
        if "{{" not in value and "{%" not in value:
            raise StartupError(f"chat_template is neither a file nor a Jinja template (got {value!r}).")
        return value
    try:
        text = Path(path).read_text("utf-8-sig")
        return json.loads(text)["chat_template"] if path.endswith(".json") else text
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartupError(f"chat_template must be UTF-8 Jinja, or JSON with a chat_template key: {error}") from None
