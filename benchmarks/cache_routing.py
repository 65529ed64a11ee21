"""How often a follow-up turn finds its image cached among three replicas, under our router and under Serve's own.

Run it as `python -m benchmarks.cache_routing`. It uses real engines, on a tiny checkpoint with random weights.
"""

import argparse
import asyncio
import random
import statistics
import time
from typing import NamedTuple

import openai
from ray import serve
from ray.serve._private.request_router import PowerOfTwoChoicesRequestRouter
from ray.serve.config import RequestRouterConfig

from testbed.clusters import serve_cluster
from testbed.standins import cached, data_url, picture, tiny
from vl_serve.app import engine_deployment, ingress_deployment
from vl_serve.fleet.router import ReportingRouter
from vl_serve.settings import Settings


class StockRouter(ReportingRouter, PowerOfTwoChoicesRequestRouter):
    """Serve's default choice of replica."""


class FollowUp(NamedTuple):
    cached: bool
    seconds: float


async def converse(
    url: str, conversations: int, turns: int, at_once: int, seed: int = 0, least_pause_s: float = 0.0
) -> list[FollowUp]:
    """Each conversation is about a picture of its own, and pauses between turns."""
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    model = (await client.models.list()).data[0].id
    images = [data_url(picture(seed + number, 672, 448), "jpeg") for number in range(conversations)]
    follow_ups, slots, rng = [], asyncio.Semaphore(at_once), random.Random(seed)

    async def conversation(image: str) -> None:
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": image}}]}]
        async with slots:
            for turn in range(turns):
                await asyncio.sleep(least_pause_s + rng.uniform(0, 0.5))
                start = time.perf_counter()
                answer = await client.chat.completions.create(model=model, messages=messages, max_tokens=4)
                if turn:
                    follow_ups.append(FollowUp(answer.media[0]["cached"], time.perf_counter() - start))
                messages.append({"role": "assistant", "content": answer.choices[0].message.content})
                messages.append({"role": "user", "content": f"What else is there, for the {turn + 1}th time?"})

    async with client:
        await asyncio.gather(*map(conversation, images))
    return follow_ups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=48)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--at-once", type=int, default=6)
    args = parser.parse_args()
    settings = Settings.from_mapping({"model": str(cached(tiny)), "device": "cpu", "kv_cache_memory_bytes": "64MiB"})
    stock = {"request_router_config": RequestRouterConfig(request_router_class="benchmarks.cache_routing:StockRouter")}
    with serve_cluster() as url:
        for name, options in (("ours", {}), ("Serve's default", stock)):
            engines = engine_deployment(settings, num_replicas=3, **options)
            serve.run(ingress_deployment(engines, settings), name="vl-serve")
            turns = asyncio.run(converse(url, args.conversations, args.turns, args.at_once))
            hits, mean_s = sum(turn.cached for turn in turns), statistics.fmean(turn.seconds for turn in turns)
            print(f"{name}: {hits} of {len(turns)} cached ({hits / len(turns):.0%}), mean {mean_s * 1e3:.0f} ms a turn")
            serve.delete("vl-serve")


if __name__ == "__main__":
    main()
