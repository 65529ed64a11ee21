"""Times transformers' processor and `generate` in float32 on posted requests, as llm_server.py times an `LLM`."""

import argparse
import base64
import io
import time
from typing import Any

import av
import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.wide.llm_server import Body, serve

_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")


class TimedGenerate:
    """It leaves out what `generate` has no option for, which only saves it work."""

    def __init__(self, model: str) -> None:
        self._processor = AutoProcessor.from_pretrained(model, padding_side="left")
        self._model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)

    def chat(self, bodies: list[Body]) -> Body:
        """One padded batch for all of them, with the options of the first."""
        first, start = bodies[0], time.perf_counter()
        inputs = self._inputs([body["messages"] for body in bodies])
        sampling = {name: first[name] for name in _SAMPLING if name in first} if first["temperature"] else {}
        length = first["max_completion_tokens"]
        generated = self._model.generate(
            **inputs, **sampling, do_sample=bool(sampling), max_new_tokens=length, eos_token_id=None
        )[:, inputs["input_ids"].shape[1] :]
        answers = [
            {"text": text, "prompt_tokens": int(mask.sum()), "output_tokens": generated.shape[1], "cached_tokens": 0}
            for text, mask in zip(self._processor.batch_decode(generated), inputs["attention_mask"], strict=True)
        ]
        return {"seconds": time.perf_counter() - start, "answers": answers}

    def _inputs(self, conversations: list[list[Body]]) -> Any:
        media: dict[str, list[Any]] = {}
        for part in (part for messages in conversations for turn in messages for part in turn["content"]):
            if (kind := part["type"]) == "text":
                continue
            file = io.BytesIO(base64.b64decode(part.pop(kind)["url"].partition(",")[2]))
            part["type"] = kind.removesuffix("_url")
            if kind == "image_url":
                media.setdefault("images", []).append(Image.open(file))
                continue
            with av.open(file) as video:
                frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
                timing = {"fps": float(video.streams.video[0].average_rate), "total_num_frames": len(frames)}
            media.setdefault("videos", []).append(frames)
            media.setdefault("video_metadata", []).append(timing)
        texts = self._processor.apply_chat_template(conversations, add_generation_prompt=True, tokenize=False)
        return self._processor(text=texts, padding=True, return_tensors="pt", **media)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    serve(TimedGenerate(args.model).chat, args.port)
