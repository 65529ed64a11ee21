"""A chat request's messages and tools, checked and typed. Each API reads its own format into these, once.

Messages are typed dicts because that is the form which chat templates take.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, takewhile
from typing import Any, Literal, NotRequired, Self, TypedDict

from vl_engine.inputs.media.reference import MediaRef
from vl_engine.tools.toolset import ToolSet

Role = Literal["system", "user", "assistant", "tool"]


class ContentPart(TypedDict):
    """Text, or the place of the next item of `Conversation.media`."""

    type: Literal["text", "image", "video"]
    text: NotRequired[str]


class MessageFunction(TypedDict):
    name: str
    arguments: Any  # parsed JSON, or the original string if it does not parse


class MessageToolCall(TypedDict):
    """A call that the assistant made in an earlier turn."""

    id: str
    type: Literal["function"]
    function: MessageFunction


class ChatMessage(TypedDict):
    role: Role
    content: str | list[ContentPart]  # a list only if it holds media
    name: NotRequired[str]
    reasoning_content: NotRequired[str]  # of an assistant's turn; the template decides whether it is shown
    tool_call_id: NotRequired[str]
    tool_calls: NotRequired[list[MessageToolCall]]


@dataclass(frozen=True)
class AutoTruncation:
    """Lets a conversation that is past a limit lose its oldest steps: see `history.py`."""

    answer_tokens: int | None = None  # to leave room for; None leaves a share of the context


@dataclass(frozen=True)
class Conversation:
    """Everything that decides a chat's prompt, and how its answer is read."""

    messages: list[ChatMessage]
    media: list[MediaRef]  # in order
    tools: ToolSet = field(default_factory=ToolSet)
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # it overrules add_generation_prompt
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    cache_salt: str | None = None
    regions_media_index: Any = None  # as the caller gave it
    end_user: str = ""  # different ones share only the pages of the system prompt and the tools
    auto_truncation: AutoTruncation | None = None

    def select(self, indices: Sequence[int]) -> Self:
        """With only these messages, and their media."""
        ends = list(accumulate(map(_media_count, self.messages), initial=0))
        media = [ref for index in indices for ref in self.media[ends[index] : ends[index + 1]]]
        return replace(self, messages=[self.messages[index] for index in indices], media=media)

    def opening(self) -> Self:
        """What it has in common with other users' conversations: the tools and the system messages at its start."""
        system = list(takewhile(lambda message: message["role"] == "system", self.messages))
        messages = [*system, ChatMessage(role="user", content="")]
        return replace(self.select(range(len(system))), messages=messages, continue_final_message=True)

    def with_pages(self, counts: Sequence[int]) -> Self:
        """With each item of `media`, and a part of its kind, repeated once for each of its pages."""
        pages = [[ref] * count for ref, count in zip(self.media, counts, strict=True)]
        remaining, messages = iter(pages), []
        for message in self.messages:
            if not isinstance(parts := message["content"], str):
                message, repeated = message.copy(), []
                for part in parts:
                    is_text = part["type"] == "text"
                    repeated += [part] if is_text else [ContentPart(type=ref.kind) for ref in next(remaining)]
                message["content"] = repeated
            messages.append(message)
        return replace(self, messages=messages, media=[ref for refs in pages for ref in refs])


def _media_count(message: ChatMessage) -> int:
    return 0 if isinstance(parts := message["content"], str) else sum(part["type"] != "text" for part in parts)
