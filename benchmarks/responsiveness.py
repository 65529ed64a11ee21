"""How long /health and a running stream pause under heavy requests: python -m benchmarks.responsiveness

It reports the largest gap between two answers of /health, and between two chunks of another key's text stream, and how
far the ingress's memory grew, while each case's requests are sent at once and answered. That key's small requests of
the same kind, each new to every cache, are timed meanwhile.

`--products` runs other cases, in which sizes multiply, on random weights with Qwen's number of tokens.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import itertools
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

import aiohttp
import av
import numpy as np
import psutil
from PIL import Image

from benchmarks import product_loads
from benchmarks.machine import describe_machine
from benchmarks.service import RunningService, launched

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HEAVY_KEY, OTHER_KEY = "heavy", "other"
PHOTOS, SIZE = 8, (4000, 3000)
HEALTH_PERIOD_S = 0.01
SMALL_PERIOD_S = 0.5
READER_PAUSE_S = 15  # of the client of a heavy stream, before it reads
LOGPROBS = {"n": 64, "max_tokens": 1000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
PRODUCT_FLAGS = (
    *("--load-format", "dummy", "--hf-overrides", json.dumps({"vocab_size": product_loads.VOCAB_SIZE})),
    "--allow-private-media-urls",
)
PRODUCT_PATIENCE_S = 20  # then the client of a heavy request hangs up
DOWNLOADS = 16
_numbers = itertools.count()


class Case(NamedTuple):
    heavy: Callable[[], list[bytes]]
    small: Callable[[], bytes]  # timed beside them
    path: str = CHAT  # of the heavy requests


def request(*parts: dict[str, Any], **fields: Any) -> bytes:
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Go on."}]}]
    return json.dumps({"messages": messages, "max_tokens": 4, "cache_salt": str(next(_numbers)), **fields}).encode()


def media_part(kind: str, file: io.BytesIO) -> dict[str, Any]:
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"}}


def photo_request(seed: int) -> bytes:
    """Smooth colour with grain, which compresses about as a phone's photo does."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(0, 230, (30, 40, 3), np.uint8)).resize(SIZE, Image.Resampling.BILINEAR)
    file = io.BytesIO()
    Image.fromarray(np.asarray(smooth) + rng.integers(0, 24, (*SIZE[::-1], 1), np.uint8)).save(file, "jpeg", quality=90)
    return request(media_part("image", file))


def small_image_request() -> bytes:
    Image.new("RGB", (224, 224), "red").save(file := io.BytesIO(), "png")
    return request(media_part("image", file))


def long_video_requests() -> list[bytes]:
    """Eight of three minutes at 720p. About 2,300 frames of each must be decoded for the 18 that are sampled."""
    scene = np.asarray(Image.effect_noise((160, 90), 60).convert("RGB").resize((1280, 720), Image.Resampling.BICUBIC))
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 30, {"preset": "ultrafast", "crf": "34", "sc_threshold": "0"})
        stream.width, stream.height = 1280, 720
        frames = (av.VideoFrame.from_ndarray(np.roll(scene, 4 * number, 1), "rgb24") for number in range(270))
        stream.codec_context.gop_size = 270
        group = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        for number, original in enumerate(group * 20):
            packet = av.Packet(bytes(original))
            packet.stream, packet.time_base, packet.is_keyframe = stream, original.time_base, original.is_keyframe
            packet.pts = packet.dts = number
            container.mux(packet)
    return [request(media_part("video", file) | {"nframes": 18, "max_pixels": 4 * 784}) for _ in range(8)]


def schema_request(fields: int, required: bool = False) -> bytes:
    mark = f"{next(_numbers):x}"
    names = [mark, *(f"p{number:x}" for number in range(1, fields))]
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    if required:
        schema["required"] = names
    return request(response_format={"type": "json_schema", "json_schema": {"name": "form", "schema": schema}})


def small_schema_request() -> bytes:
    return schema_request(2)


def small_pdf_request() -> bytes:
    return request(product_loads.pdf_part(next(_numbers)))


CASES = {
    "no load, images": Case(list, small_image_request),
    "no load, schemas": Case(list, small_schema_request),
    "photos": Case(lambda: [photo_request(next(_numbers)) for _ in range(PHOTOS)], small_image_request),
    "logprobs": Case(lambda: [request(**LOGPROBS)], small_image_request),
    "logprobs, streamed late": Case(lambda: [request(**LOGPROBS, stream=True)], small_image_request),
    "long videos": Case(long_video_requests, small_image_request),
    "optional strings": Case(lambda: [schema_request(7000) for _ in range(4)], small_schema_request),
    "required strings": Case(lambda: [schema_request(6500, required=True) for _ in range(4)], small_schema_request),
}


def product_cases(files_url: str) -> dict[str, Case]:
    def biases(prompts: int) -> Case:
        return Case(lambda: [json.dumps(product_loads.biased_prompts(prompts)).encode()], request, COMPLETIONS)

    def slow_pdfs() -> list[bytes]:
        return [request(*(product_loads.pdf_part(next(_numbers), pages=8, depth=7) for _ in range(2)))]

    def download() -> bytes:
        return request({"type": "image_url", "image_url": {"url": f"{files_url}/{next(_numbers)}"}})

    return {
        "no load": Case(list, request),
        "strict schema": Case(lambda: [request(**product_loads.strict_format())], small_schema_request),
        "strict tool": Case(lambda: [request(**product_loads.strict_tool())], small_schema_request),
        "biases, 100 prompts": biases(100),
        "biases, 6 prompts": biases(6),
        "ambiguous grammar": Case(lambda: [request(**product_loads.ambiguous_grammar())], small_schema_request),
        "slow PDFs": Case(slow_pdfs, small_pdf_request),
        "downloads": Case(lambda: [download() for _ in range(DOWNLOADS)], small_image_request),
    }


def session_of(url: str, key: str, **options: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {key}"}, **options)


@contextlib.asynccontextmanager
async def watching_gaps(url: str) -> AsyncIterator[Callable[[], str]]:
    """Polls /health and reads a text stream during the block. Afterwards, the function gives their largest gaps."""
    health: list[float] = []
    chunks: list[float] = []

    async def poll() -> None:
        while True:
            async with session.get("/health"):
                health.append(time.monotonic())
            await asyncio.sleep(HEALTH_PERIOD_S)

    async def stream() -> None:
        """A stream that runs out of context is followed by another at once."""
        async with session.post("/tokenize", json={"prompt": " red"}) as response:
            word = (await response.json())["tokens"][-1]
        body = {"messages": [{"role": "user", "content": "Go on."}], "logit_bias": {word: 100}, "stream": True}
        while True:
            async with session.post(CHAT, json=body) as response:
                async for _ in response.content.iter_any():
                    chunks.append(time.monotonic())

    def largest(times: list[float]) -> str:
        return f"{max(b - a for a, b in itertools.pairwise([*times, ended]) if b > began) * 1000:.0f} ms"

    async with session_of(url, OTHER_KEY, raise_for_status=True) as session, asyncio.TaskGroup() as group:
        watchers = [group.create_task(poll()), group.create_task(stream())]
        await asyncio.sleep(1)
        began = time.monotonic()
        yield lambda: f"/health {largest(health)}, stream {largest(chunks)}, over {ended - began:.1f} s"
        ended = time.monotonic()
        for watcher in watchers:
            watcher.cancel()


def _is_ingress(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):  # such as a renderer that has just been killed
        return ":ingress" in " ".join(process.cmdline())
    return False


@contextlib.asynccontextmanager
async def watching_memory(service: RunningService) -> AsyncIterator[Callable[[], str]]:
    """Polls the ingress's resident memory during the block. Afterwards, the function gives its largest growth."""
    [ingress] = filter(_is_ingress, service.processes())
    sizes = [ingress.memory_info().rss]

    async def poll() -> None:
        while True:
            await asyncio.sleep(HEALTH_PERIOD_S)
            sizes.append(ingress.memory_info().rss)

    async with asyncio.TaskGroup() as group:
        watcher = group.create_task(poll())
        yield lambda: f"ingress +{(max(sizes) - sizes[0]) / 2**20:.0f} MiB"
        watcher.cancel()


async def measure(service: RunningService, case: Case, heavy: list[bytes], patience_s: float | None) -> str:
    small_s: list[float] = []
    done = asyncio.Event()

    async def send(session: aiohttp.ClientSession, path: str, body: bytes) -> int:
        async with session.post(path, data=io.BytesIO(body)) as response:
            if response.content_type == "text/event-stream":
                await asyncio.sleep(READER_PAUSE_S)
            async for _ in response.content.iter_any():
                pass
            return response.status

    async def send_heavy(body: bytes) -> int | str:
        try:
            return await asyncio.wait_for(send(heavy_session, case.path, body), patience_s)
        except TimeoutError:
            return "hung up"

    async def send_small_ones() -> None:
        while not done.is_set():
            sent = time.monotonic()
            assert await send(other_session, CHAT, case.small()) == 200
            small_s.append(time.monotonic() - sent)
            await asyncio.sleep(SMALL_PERIOD_S)

    async with session_of(service.url, HEAVY_KEY) as heavy_session, session_of(service.url, OTHER_KEY) as other_session:
        await send(other_session, CHAT, case.small())
        async with watching_memory(service) as growth, watching_gaps(service.url) as gaps:
            answers, small_ones = asyncio.gather(*map(send_heavy, heavy)), asyncio.create_task(send_small_ones())
            statuses = Counter(await answers if heavy else await asyncio.sleep(2, ()))
            done.set()
            await small_ones
    slowest = f"slowest of {len(small_s)} small requests {max(small_s):.2f} s"
    return f"{gaps()}; {growth()}; {slowest}; statuses {dict(statuses)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--products", action="store_true")
    parser.add_argument("--cases", nargs="+", help="their names; by default all")
    args = parser.parse_args()
    flags, patience_s = (PRODUCT_FLAGS, PRODUCT_PATIENCE_S) if args.products else ((), None)
    with product_loads.large_downloads() as files_url:
        cases = product_cases(files_url) if args.products else CASES
        if not set(args.cases or ()) <= cases.keys():
            parser.error(f"The cases are {list(cases)}.")
        with launched("demo", *flags, environment={"VL_SERVE_API_KEY": f"{HEAVY_KEY},{OTHER_KEY}"}) as service:
            print(describe_machine())
            for name, _ in itertools.product(args.cases or cases, range(args.runs)):
                heavy = cases[name].heavy()
                result = asyncio.run(measure(service, cases[name], heavy, patience_s))
                print(f"{name} ({sum(map(len, heavy)) / 1e6:.1f} MB): {result}", flush=True)


if __name__ == "__main__":
    main()
