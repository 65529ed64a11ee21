"""Reads the answer out of a whole response of any of the APIs."""

import json
from collections.abc import Mapping
from typing import Any


def read_answer(body: Mapping[str, Any]) -> tuple[str, str]:
    """The first text, or the vectors or scores as JSON, and how it ended: stop, length or repetition."""
    if "choices" in body:
        first, reasons = body["choices"][0], [choice["finish_reason"] for choice in body["choices"]]
        text = first["message"]["content"] if "message" in first else first["text"]
        return text or "", next((reason for reason in reasons if reason in ("length", "repetition")), "stop")
    if "content" in body:  # Anthropic's Messages
        text = "".join(block.get("text", "") for block in body["content"])
        return text, "length" if body["stop_reason"] == "max_tokens" else "stop"
    if "output" in body:  # OpenAI's Responses
        text = "".join(part["text"] for item in body["output"] if item["type"] == "message" for part in item["content"])
        if details := body.get("incomplete_details"):
            return text, "repetition" if details.get("stop_reason") == "repetition_detected" else "length"
        return text, "stop"
    return json.dumps(body.get("data") or body.get("results") or body["embeddings"], ensure_ascii=False), "stop"
