"""The items of a response's output while they are written: reasoning, a message, or a call."""

import secrets
from dataclasses import dataclass, field

from vl_engine.protocol.logprobs import Logprobs
from vl_serve.api.logprobs import LogprobEncoder
from vl_serve.api.responses import shapes
from vl_serve.api.responses.tools import ToolName, custom_input

TokenLogprobs = list[tuple[int, Logprobs]]


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


@dataclass
class OutputReasoning:
    pieces: list[str] = field(default_factory=list)
    status: shapes.ItemStatus = "in_progress"
    id: str = field(default_factory=lambda: _new_id("rs"))

    def part(self) -> shapes.ReasoningText:
        return {"type": "reasoning_text", "text": "".join(self.pieces)}

    def shaped(self) -> shapes.ReasoningItem:
        content = [self.part()] if self.pieces else []
        return {"type": "reasoning", "id": self.id, "status": self.status, "summary": [], "content": content}


@dataclass
class OutputMessage:
    encoder: LogprobEncoder
    pieces: list[str] = field(default_factory=list)
    logprobs: TokenLogprobs = field(default_factory=list)
    status: shapes.ItemStatus = "in_progress"
    id: str = field(default_factory=lambda: _new_id("msg"))

    def part(self) -> shapes.OutputText:
        logprobs = self.encoder.chat(self.logprobs)
        return {"type": "output_text", "text": "".join(self.pieces), "annotations": [], "logprobs": logprobs}

    def shaped(self) -> dict[str, object]:
        """A `MessageItem`, for `json_pieces`. It has its one part from the first piece on."""
        content = iter([self.part()] if self.pieces else [])
        return {"type": "message", "id": self.id, "status": self.status, "role": "assistant", "content": content}


@dataclass
class OutputCall:
    tool: ToolName
    pieces: list[str] = field(default_factory=list)  # of the arguments
    status: shapes.ItemStatus = "in_progress"
    call_id: str = field(default_factory=lambda: _new_id("call"))

    def __post_init__(self) -> None:
        self.id = _new_id("ctc" if self.tool.custom else "fc")

    def input(self) -> str:
        """Of a custom tool, once the call has ended."""
        return custom_input("".join(self.pieces))

    def shaped(self) -> shapes.FunctionCallItem | shapes.CustomCallItem:
        call: shapes.CallItem = {"id": self.id, "status": self.status, "call_id": self.call_id, "name": self.tool.name}
        if self.tool.namespace:
            call["namespace"] = self.tool.namespace
        if self.tool.custom:
            return {"type": "custom_tool_call", **call, "input": self.input()}
        return {"type": "function_call", **call, "arguments": "".join(self.pieces)}


OutputItem = OutputReasoning | OutputMessage | OutputCall
