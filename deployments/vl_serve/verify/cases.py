"""The conversations to compare on."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vl_engine.demo.drawings import example
from vl_engine.errors import StartupError
from vl_serve.bench.workloads import random_jpeg, read_conversations


@dataclass(frozen=True)
class Case:
    name: str
    messages: list[dict[str, Any]]
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)


def built_in(with_video: bool = True) -> list[Case]:
    """Sizes that are no multiple of a token's, and that leave ragged attention windows."""
    colour, which, box = (
        example(0, "colour", (320, 240)),
        example(1, "which", (224, 224)),
        example(2, "locate", (640, 480)),
    )
    photograph = {"type": "image_url", "image_url": {"url": random_jpeg(random.Random(0), (333, 517))}}
    frames = [example(seed, size=(168, 112)).drawings[0].data_url() for seed in range(8)]
    turns = [
        {"role": "system", "content": "Answer briefly."},
        *colour.messages(image_first=False),
        {"role": "assistant", "content": colour.answer},
        _asking("How many shapes are there?"),
    ]
    cases = [
        Case("text", [_asking("Translate “naïve café” into 中文, and explain each character.")]),
        Case("one image", [_asking("Describe this picture.", photograph)]),
        Case("two images", which.messages()),
        Case("several turns", turns),
        Case("grounding", box.messages()),
    ]
    video = Case("video", [_asking("What do you see?", {"type": "video", "video": frames, "fps": 4})])
    return [*cases, video] if with_video else cases


def typed(prompt: str, images: Sequence[str]) -> Case:
    return Case("prompt", [_asking(prompt, *({"type": "image", "image": image} for image in images))])


def from_file(path: Path) -> list[Case]:
    cases = []
    for number, body in enumerate(read_conversations(path, output_len=1), 1):
        case = Case(f"conversation {number}", body["messages"], body.get("mm_processor_kwargs") or {})
        if body.get("tools"):
            raise StartupError(f"In {path}, {case.name} has tools, which verify does not compare.")
        cases.append(case)
    return cases


def _asking(question: str, *media: dict[str, Any]) -> dict[str, Any]:
    return {"role": "user", "content": [*media, {"type": "text", "text": question}]}
