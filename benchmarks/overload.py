"""Offers a server five times what it can serve, and reports how requests end and what its memory does.

Run it as `python -m benchmarks.overload`. It uses a real engine, on a tiny checkpoint with random weights. With
`--tenants`, one API key floods while another sends light requests, whose first tokens are timed beside an idle fleet's.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil
from ray import serve

from testbed.clusters import serve_cluster
from testbed.standins import cached, data_url, picture, tiny
from vl_serve.app import build
from vl_serve.http.keys import NAMED_KEYS_VARIABLE


class Outcome(NamedTuple):
    status: int
    seconds: float
    retry_after: str | None
    timings: dict[str, float]  # as the server measured them


def bodies(model: str) -> Iterator[dict]:
    """A salt of its own keeps each request from finding the picture cached."""
    content = [{"type": "image_url", "image_url": {"url": data_url(picture(0, 896, 672), "jpeg")}}]
    for _ in itertools.count():
        messages = [{"role": "user", "content": content}]
        salt = str(time.monotonic_ns())
        yield {"model": model, "messages": messages, "max_tokens": 16, "cache_salt": salt, "return_timings": True}


async def post(session: aiohttp.ClientSession, body: dict) -> Outcome:
    start = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body) as response:
        timings = (await response.json()).get("timings", {})
        return Outcome(response.status, time.perf_counter() - start, response.headers.get("retry-after"), timings)


def session_of(url: str, key: str) -> aiohttp.ClientSession:
    headers = {"authorization": f"Bearer {key}"}
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), headers=headers)


async def overload(url: str, model: str, factor: float, seconds: float) -> tuple[float, list[Outcome]]:
    """The capacity in requests a second, and the outcomes of Poisson arrivals at `factor` times that."""
    rng, source = random.Random(0), bodies(model)
    async with session_of(url, "flood") as session:

        async def serial(requests: int) -> None:
            for body in itertools.islice(source, requests):
                assert (await post(session, body)).status == 200

        await serial(2)
        start = time.perf_counter()
        await asyncio.gather(serial(4), serial(4))
        capacity = 8 / (time.perf_counter() - start)

        tasks, start, due = [], time.perf_counter(), 0.0
        while (due := due + rng.expovariate(factor * capacity)) < seconds:
            await asyncio.sleep(start + due - time.perf_counter())
            tasks.append(asyncio.create_task(post(session, next(source))))
        return capacity, await asyncio.gather(*tasks)


def server_bytes() -> int:
    return sum(process.memory_full_info().pss for process in psutil.Process().children(recursive=True))


async def light_requests(url: str, model: str, seconds: float) -> dict[str, list[Outcome]]:
    """A short question and one about a small picture by turns, each for one token, so that it ends with its first."""
    outcomes: dict[str, list[Outcome]] = {"text": [], "picture": []}
    rng, end = random.Random(1), time.monotonic() + seconds
    async with session_of(url, "light") as session:
        while time.monotonic() < end:
            question = {"type": "text", "text": f"{rng.random()}: what is this?"}
            image = {"type": "image_url", "image_url": {"url": data_url(picture(rng.getrandbits(30), 224, 224))}}
            for kind, content in (("text", [question]), ("picture", [image, question])):
                await asyncio.sleep(rng.uniform(0, 0.2))
                body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
                outcomes[kind].append(await post(session, body))
    return outcomes


async def watch_steps(url: str, model: str, gaps: list[float]) -> None:
    """Records the gaps of a stream, which gets a token in every step."""
    body = {"model": model, "prompt": "Go on", "max_tokens": 3000, "ignore_eos": True, "stream": True, "logprobs": 0}
    async with session_of(url, "watch") as session:
        while True:
            async with session.post("/v1/completions", json=body) as response:
                last = None
                async for _ in response.content.iter_any():
                    gaps += [time.perf_counter() - last] if last else []
                    last = time.perf_counter()


async def measure_tenants(url: str, model: str, factor: float, seconds: float) -> None:
    idle = await light_requests(url, model, 10)
    flooding = asyncio.create_task(overload(url, model, factor, seconds))
    await asyncio.sleep(10)
    steps: list[float] = []
    watching = asyncio.create_task(watch_steps(url, model, steps))
    busy = await light_requests(url, model, seconds - 10)
    watching.cancel()
    _, flood = await flooding
    step_s = np.percentile(steps, 99)
    print(f"flood: {dict(Counter(each.status for each in flood))}; a step takes {step_s:.3f} s at P99")
    for kind in idle:
        idle_s, busy_s = (np.percentile([each.seconds for each in run[kind]], 99) for run in (idle, busy))
        print(
            f"light, {kind}: {dict(Counter(each.status for each in busy[kind]))}; P99 first token {busy_s:.3f} s, idle "
            f"{idle_s:.3f} s; the target is {3 * idle_s + step_s:.3f} s"
        )


async def measure(url: str, model: str, factor: float, seconds: float, bound_s: float) -> None:
    running = asyncio.create_task(overload(url, model, factor, seconds))
    memory = []
    while not (await asyncio.wait([running], timeout=seconds / 10))[0]:
        memory.append(await asyncio.to_thread(server_bytes))
    capacity, outcomes = running.result()
    print(f"capacity {capacity:.1f} requests/s; offered {len(outcomes) / seconds:.1f} requests/s for {seconds:g} s")
    for status, count in sorted(Counter(outcome.status for outcome in outcomes).items()):
        times = sorted(outcome.seconds for outcome in outcomes if outcome.status == status)
        print(f"{status}: {count}, median {statistics.median(times):.3f} s, P99 {times[count * 99 // 100]:.3f} s")
    waits = np.array([each.timings["queue"] for each in outcomes if each.status == 200])
    print(
        f"waits of the admitted: median {np.median(waits):.2f} s, P95 {np.percentile(waits, 95):.2f} s; "
        f"{np.mean(waits <= 1.3 * bound_s):.1%} began within 1.3 times the bound of {bound_s:g} s"
    )
    print("memory of the server's processes (PSS, MiB):", *(f"{size / 2**20:.0f}" for size in memory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factor", type=float, default=5)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--max-queue-delay-s", type=float, default=5)
    parser.add_argument("--tenants", action="store_true")
    args = parser.parse_args()
    model = str(cached(tiny))
    if args.tenants:
        os.environ[NAMED_KEYS_VARIABLE] = json.dumps([{"key": key} for key in ("flood", "light", "watch")])
    # Small caches, so that they are full early and what follows shows any leak.
    caches = {"kv_cache_memory_bytes": "16MiB", "mm_embedding_cache_bytes": "16MiB"}
    with serve_cluster() as url:
        settings = {"model": model, "device": "cpu", "max_queue_delay_s": args.max_queue_delay_s, **caches}
        serve.run(build(settings), name="vl-serve")
        if args.tenants:
            asyncio.run(measure_tenants(url, model, args.factor, args.seconds))
        else:
            asyncio.run(measure(url, model, args.factor, args.seconds, args.max_queue_delay_s))


if __name__ == "__main__":
    main()
