"""The items of a response's output while they are written: reasoning, a message, or a function call."""

import secrets
from dataclasses import dataclass, field

from vl_engine.protocol.logprobs import Logprobs
from vl_serve.api.logprobs import LogprobEncoder
from vl_serve.api.responses import shapes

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
    name: str
    pieces: list[str] = field(default_factory=list)  # of the arguments
    status: shapes.ItemStatus = "in_progress"
    id: str = field(default_factory=lambda: _new_id("fc"))
    call_id: str = field(default_factory=lambda: _new_id("call"))

    def shaped(self) -> shapes.FunctionCallItem:
        return {
            "type": "function_call",
            "id": self.id,
            "status": self.status,
            "call_id": self.call_id,
            "name": self.name,
            "arguments": "".join(self.pieces),
        }


OutputItem = OutputReasoning | OutputMessage | OutputCall
