"""Reads OpenAI's and Qwen's messages into a typed `Conversation`, and collects their media."""

import dataclasses
import json
from typing import Any, Literal

from vl_engine.config.declaration import suggestion
from vl_engine.errors import RequestError
from vl_engine.inputs.media.options import LOW_DETAIL_PIXELS, OPTION_NAMES, PromptOptions
from vl_engine.inputs.media.reference import MediaRef
from vl_engine.inputs.media.sources import scheme_of
from vl_engine.inputs.prompts.conversation import ChatMessage, ContentPart, Conversation, MessageToolCall, Role
from vl_engine.inputs.prompts.unread import LONGEST_NAME, REASONING_KEYS, is_empty, plain_name, refuse_unread
from vl_engine.protocol.fields import as_json, as_list, as_object, as_text, well_formed

PARTS_PER_MESSAGE = 8  # on average, at the limit on messages

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_MEDIA_PARTS: dict[str, Literal["image", "video"]] = {
    "image_url": "image",
    "image": "image",
    "image_pil": "image",
    "file": "image",
    "video_url": "video",
    "video": "video",
}
# Agent frameworks send an answer back in their own blocks: its reasoning, and a copy of each of its `tool_calls`.
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_content", "reasoning_text", "redacted_thinking")
_THINKING_KEYS = (*REASONING_KEYS, "text", "content", "summary")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_BASE64 = "data:;base64,"
_LONGEST_PATH = 4096  # characters
_FILE_SOURCES = ("file_data", "file_url", "url", "path")
_MESSAGE_KEYS = ("content", "images", "tool_calls")
_MEDIA_OPTIONS = OPTION_NAMES | {"detail"}
# What clients write beside a file for their own use, or for other servers' caches.
_MEDIA_LABELS = frozenset(  # by `plain_name`
    {"type", "id", "uuid", "index", "name", "filename", "alt", "title", "width", "height", "format"}
    | {"mimetype", "mediatype", "contenttype", "modalities", "metadata", "extras", "provideroptions", "providerdata"}
    | {"providermetadata", "cachecontrol", "promptcachebreakpoint", "rawfps"}
)


def read_messages(messages: Any, options: PromptOptions, limit: int) -> Conversation:
    """`options` are those that each image and video starts from, and `limit` is max_messages."""
    if not 0 < len(as_list(messages, "messages")) <= limit:
        raise RequestError(f"messages must hold from 1 to {limit} messages (max_messages).", "messages")
    conversation = Conversation([], [])
    parts = 0
    for index, raw in enumerate(messages):
        param = f"messages[{index}]"
        message = as_object(raw, param)
        parts += sum(len(value) for value in message.values() if isinstance(value, list | tuple))
        if parts > limit * PARTS_PER_MESSAGE:
            raise RequestError(
                f"messages may hold at most {limit * PARTS_PER_MESSAGE} parts and tool calls (max_messages).",
                "messages",
            )
        conversation.messages.append(_message(message, options, conversation.media, param))
    options.check_videos(sum(ref.kind == "video" for ref in conversation.media))
    return conversation


def _message(raw: dict[str, Any], options: PromptOptions, media: list[MediaRef], param: str) -> ChatMessage:
    role = _ROLES.get(str(raw.get("role")))
    if role is None:
        raise RequestError(f"{param}.role must be one of {', '.join(_ROLES)}.", f"{param}.role")
    for name in ("function_call", "audio"):
        if name in raw:
            raise RequestError(f"{param}.{name} is not supported.", f"{param}.{name}")
    refuse_unread(raw, (*_MESSAGE_KEYS, "refusal", *REASONING_KEYS) if role == "assistant" else _MESSAGE_KEYS, param)
    parts: list[ContentPart] = []
    thoughts: list[str] = []
    for index, image in enumerate(as_list(raw.get("images", []), f"{param}.images")):
        parts += _listed_image(image, options, media, f"{param}.images[{index}]")
    content = raw.get("content", "" if role == "assistant" or parts else None)
    if isinstance(content, list | tuple):
        for index, part in enumerate(content):
            kind = part.get("type") if role == "assistant" and isinstance(part, dict) else None
            if kind in _THINKING_PARTS:
                thoughts += _thoughts(part)
            elif not (kind in _CALL_PARTS and raw.get("tool_calls")):
                parts += read_parts(part, options, media, f"{param}.content[{index}]")
    elif isinstance(content, str):
        parts += _text(content, f"{param}.content")
    else:
        raise RequestError(f"{param}.content must be a string or a list of parts.", f"{param}.content")
    if role == "assistant":
        parts += _text(raw.get("refusal", ""), f"{param}.refusal")
    is_text = all(part["type"] == "text" for part in parts)  # Qwen's templates join them, and others need a string

    message: ChatMessage = {"role": role, "content": "".join(part["text"] for part in parts) if is_text else parts}
    for key in ("name", "tool_call_id"):
        if key in raw:
            message[key] = as_text(raw[key], f"{param}.{key}")
    if thoughts:
        message["reasoning_content"] = well_formed("\n\n".join(thoughts))
    if role == "assistant" and (keys := [key for key in REASONING_KEYS if raw.get(key)]):
        message["reasoning_content"] = as_text(raw[keys[0]], f"{param}.{keys[0]}")
        if other := next((key for key in keys if raw[key] != raw[keys[0]]), None):
            raise RequestError(f"{param}.{other} differs from its {keys[0]}. Give one of them.", f"{param}.{other}")
    if calls := as_list(raw.get("tool_calls", []), f"{param}.tool_calls"):
        if role != "assistant":
            raise RequestError(f"{param} has tool_calls, so its role must be assistant.", f"{param}.tool_calls")
        message["tool_calls"] = [_tool_call(call, f"{param}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def _text(value: Any, param: str) -> list[ContentPart]:
    text = as_text(well_formed(value) if isinstance(value, str) else value, param)
    return [{"type": "text", "text": text}] if text else []


def _thoughts(part: dict[str, Any]) -> list[str]:
    """Each library has its own key for the text, and some a list of parts there. What is encrypted has no text."""
    values = [part[key] for key in _THINKING_KEYS if part.get(key)][:1]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    texts = (item.get("text") if isinstance(item, dict) else item for item in items)
    return [text for text in texts if isinstance(text, str)]


def _listed_image(image: Any, defaults: PromptOptions, media: list[MediaRef], param: str) -> list[ContentPart]:
    """An item of a message's `images`, where Ollama's clients put base64. Those come before the message's text."""
    if isinstance(image, dict):
        return read_parts(image, defaults, media, param)
    media.append(MediaRef.of("image", with_base64_scheme(image), defaults.image, param))
    return [{"type": "image"}]


def with_base64_scheme(source: Any) -> Any:
    """Bare base64 as a data URL. A URL or a path stays as it is."""
    is_bare = isinstance(source, str) and not scheme_of(source) and "." not in source[:_LONGEST_PATH]
    return _BASE64 + source if is_bare else source


def read_parts(raw: Any, defaults: PromptOptions, media: list[MediaRef], param: str) -> list[ContentPart]:
    """One that has both a file and text is read as two, with the file first, as in Qwen's training."""
    part = {"text": raw} if isinstance(raw, str) else as_object(raw, param)
    name = str(part.get("type", ""))
    if name in ("", "text"):
        otherwise = "text" if "text" in part else name
        # An empty file beside text says nothing. Alone, it is refused for what it lacks.
        given = (key for key in _MEDIA_PARTS if key in part and not (otherwise and is_empty(part[key])))
        name = next(given, otherwise)
    if name in ("text", "refusal"):
        refuse_unread(part, [name], param)
        return _text(part.get(name), f"{param}.{name}")
    if name not in _MEDIA_PARTS:
        message = f"{param}.type must be one of text, image_url, video_url, image, video, file."
        raise RequestError(message, f"{param}.type")
    text = _text(part.pop("text", ""), f"{param}.text")
    media.append(_media_ref(part, name, defaults, media, param))
    return [{"type": _MEDIA_PARTS[name]}, *text]


def _media_ref(part: dict[str, Any], name: str, defaults: PromptOptions, media: list[MediaRef], param: str) -> MediaRef:
    kind = _MEDIA_PARTS[name]
    source, part, source_param = _file_source(part, param) if name == "file" else _media_source(part, name, param)
    if "page" in part and "pages" not in part:
        part["pages"] = part.pop("page")
    _check_media_keys(part, source, _MEDIA_OPTIONS - {"pages"} if kind == "video" else _MEDIA_OPTIONS, param)
    param = source_param
    # Counting the videos before each one takes quadratic time, so it is done only for a list of rates.
    options = defaults.of(kind, sum(ref.kind == "video" for ref in media) if defaults.rates else 0)
    asked = {option: value for option, value in part.items() if option in OPTION_NAMES}
    detail = part.get("detail", "auto")
    if detail not in ("auto", "low", "high", "original"):
        raise RequestError(f"{param}.detail must be auto, low, high or original.", f"{param}.detail")
    if detail == "low":
        options = options.overlaid({"max_pixels": min(options.max_pixels or options.cap, LOW_DETAIL_PIXELS)}, param)
    ref = MediaRef.of(kind, source, options.overlaid(asked, param), param)
    return dataclasses.replace(ref, is_file_part=True) if name == "file" else ref


def _check_media_keys(part: dict[str, Any], source: Any, options: frozenset[str], param: str) -> None:
    """Any other key may be a second file, or an option that chooses what the model sees."""
    for key, value in part.items():
        repeats_source = isinstance(value, str) and isinstance(source, str) and value == source
        if key not in options and plain_name(key) not in _MEDIA_LABELS and not is_empty(value) and not repeats_source:
            name = str(key)[:LONGEST_NAME]
            advice = suggestion(name, options - part.keys())
            advice = advice or f"A part has one file, and may have the options {', '.join(sorted(options))}."
            raise RequestError(f"{param} has the key {name!r}, which would not be read. {advice}", param)


def _with_inner(part: dict[str, Any], inner: Any, param: str) -> dict[str, Any]:
    """A part's fields together with those of its inner object."""
    fields = as_object(inner, param)
    for key in fields.keys() & part.keys():
        if plain_name(key) not in _MEDIA_LABELS and str(fields[key]) != str(part[key]):
            raise RequestError(f"{param} and the part around it differ in {key}. Give it once.", param)
    return part | fields


def _media_source(part: dict[str, Any], name: str, param: str) -> tuple[Any, dict[str, Any], str]:
    """The source, the other fields of the part and of its inner object, and the name of the source's field."""
    # transformers' messages put the source under "url" or "path".
    field = next((field for field in (name, f"{_MEDIA_PARTS[name]}_url", "url", "path") if field in part), name)
    source, param = part.pop(field, None), f"{param}.{field}"
    if isinstance(source, dict):
        part = _with_inner(part, source, param)
        source = part.pop("url", None)
    if source is None:
        raise RequestError(f"{param} must give a url.", param)
    return source, part, param


def _file_source(part: dict[str, Any], param: str) -> tuple[Any, dict[str, Any], str]:
    """Likewise. A chat has the file's fields in an inner object, and the Responses API has them in the part."""
    if isinstance(part.get("file"), dict):
        param = f"{param}.file"
        part = _with_inner(part, part.pop("file"), param)
    if "file_id" in part:
        message = f"{param}.file_id is not supported: this server stores no files. Give file_data or file_url."
        raise RequestError(message, f"{param}.file_id")
    given = [field for field in ("file", *_FILE_SOURCES) if not is_empty(part.get(field, ""))]
    if len(given) != 1:
        raise RequestError(f"{param} must give either file_data or file_url.", param)
    source = part.pop(given[0])
    if given == ["file_data"] and isinstance(source, str) and not scheme_of(source):
        source = _BASE64 + source
    return source, part, f"{param}.{given[0]}"


def _tool_call(raw: Any, param: str) -> MessageToolCall:
    call = as_object(raw, param)
    function = as_object(call.get("function"), f"{param}.function")
    advice = "Put a call's arguments in its function.arguments."
    refuse_unread(call, ["function"], param, advice)
    refuse_unread(function, ["arguments"], f"{param}.function", advice)
    name = as_text(function.get("name"), f"{param}.function.name")
    arguments = function.get("arguments") or {}
    try:
        # Templates take an object. A call that the model cut short stays the string that it was.
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        as_json(parsed, param)
        arguments = parsed
    except (ValueError, RecursionError):
        as_text(arguments, f"{param}.function.arguments")
    call_id = as_text(call.get("id", ""), f"{param}.id")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
