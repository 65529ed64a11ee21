"""How the time and memory of reading an input grow when it is ten times as large: python -m benchmarks.input_growth

Each input goes from messages to token ids and resized pixels, in a new process. Linear growth is a ratio of 10. The
memory is read from Linux's /proc, and leaves out the child process that indexes a video.
"""

import asyncio
import base64
import io
import multiprocessing
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from benchmarks.preprocessing import photo
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.inputs.prompts.builder import PromptBuilder


def url(data: bytes) -> str:
    return "data:;base64," + base64.b64encode(data).decode()


def clip(seconds: int) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", 30, {"preset": "ultrafast", "g": "60"}, width=640, height=360)
        pixels = np.random.default_rng(0).integers(0, 256, (18, 32, 3), np.uint8).repeat(20, 0).repeat(20, 1)
        for index in range(30 * seconds):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, 2 * index, 1))))
        container.mux(stream.encode())
    return file.getvalue()


def user(*parts: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": list(parts)}]


INPUTS = {
    "50 kB of text": lambda times: user("What colour is the circle on the left, and where? " * 1000 * times),
    "200 messages": lambda times: user("What colour is the circle on the left?") * 200 * times,
    "a 1.2-megapixel JPEG": lambda times: user(
        {"image": url(photo(round(1264 * times**0.5), round(948 * times**0.5)))}
    ),
    "4 JPEGs": lambda times: user(*[{"image": url(photo(1264, 948))}] * 4 * times),
    "6 s of video at 2 fps": lambda times: user({"video": url(clip(6 * times))}),
    "6 s of video, 12 frames": lambda times: user({"video": url(clip(6 * times)), "nframes": 12}),
}


def status(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))


def measure(messages: list[dict[str, Any]]) -> tuple[float, int]:
    """Seconds, and the bytes by which the peak memory rose."""
    checkpoint = Checkpoint("demo")
    settings = EngineSettings(model="demo", max_model_len=10**6, mm_processor_kwargs={"max_pixels": 12845056})
    builder = PromptBuilder(settings, checkpoint, Tokenizer(checkpoint))

    def read(messages: list[dict[str, Any]]) -> list[torch.Tensor]:
        return [span.media.source.load() for span in asyncio.run(builder.chat(messages)).spans]

    read(user({"image": url(photo(64, 64))}))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = status("VmRSS"), time.perf_counter()
    read(messages)
    return time.perf_counter() - start, status("VmHWM") - before


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "vl_engine.inputs.prompts.builder", "vl_engine.inputs.media.container"])
    print(f"{'':26}{'ms':>8}{'10x':>8}{'ratio':>7}{'MB':>8}{'10x':>8}{'ratio':>7}")
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name, make in INPUTS.items():
            (time_1, memory_1), (time_10, memory_10) = (pool.apply(measure, [make(times)]) for times in (1, 10))
            row = f"{name:26}{time_1 * 1e3:8.0f}{time_10 * 1e3:8.0f}{time_10 / time_1:7.1f}"
            print(f"{row}{memory_1 / 1e6:8.1f}{memory_10 / 1e6:8.1f}{memory_10 / max(memory_1, 1):7.1f}")


if __name__ == "__main__":
    main()
