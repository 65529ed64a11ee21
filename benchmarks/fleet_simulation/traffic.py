"""Bursty, mixed traffic: chat, conversations about photos, and agents that send screenshots."""

import itertools
import math
import random
from typing import NamedTuple

from vl_serve.fleet.replica.cost import MediaProfile, RequestProfile


class TrafficClass(NamedTuple):
    rate: float  # sessions a second, for each replica that the fleet may grow to, outside bursts
    burst: float  # the factor on that rate in a burst
    images: int
    patches: int  # of each image
    turns: float  # the mean
    output_tokens: int  # the median


TRAFFIC_CLASSES = (
    TrafficClass(rate=0.16, burst=4.0, images=0, patches=0, turns=2.0, output_tokens=200),
    TrafficClass(rate=0.07, burst=2.5, images=1, patches=10_764, turns=3.0, output_tokens=120),  # 1080p
    TrafficClass(rate=0.05, burst=2.5, images=2, patches=42_196, turns=1.5, output_tokens=60),  # 4K
)
HOT_SHARE = 0.1  # of the photo sessions are about one and the same photo
BURST_S, CALM_S = 90.0, 300.0  # the mean length of each; the classes burst independently, each over RAMP_S
RAMP_S = 30.0
SWELL = 0.3  # all rates also rise and fall by this share, once in a run


class Arrival(NamedTuple):
    at: float
    profile: RequestProfile
    output_tokens: int  # which no policy knows in advance


def arrivals(size: int, seconds: float, seed: int) -> list[Arrival]:
    """The bursts fall at the same times for every `size`."""
    keys = itertools.count(1)
    hot = next(keys)
    result = []
    for number, kind in enumerate(TRAFFIC_CLASSES):
        bursts = _bursts(random.Random(f"bursts {seed} {number}"), seconds)
        rng = random.Random(f"sessions {seed} {number}")
        peak, at = kind.rate * kind.burst * (1 + SWELL) * size, 0.0
        while (at := at + rng.expovariate(peak)) < seconds:
            level = sum(min(at - start, end - at, RAMP_S) / RAMP_S for start, end in bursts if start < at < end)
            swell = 1 - SWELL * math.cos(2 * math.pi * at / seconds)
            if rng.random() < kind.rate * size * (1 + (kind.burst - 1) * level) * swell / peak:
                is_hot = kind.images == 1 and rng.random() < HOT_SHARE
                images = [hot] if is_hot else [next(keys) for _ in range(kind.images)]
                result += _session(kind, at, images, keys, rng)
    return sorted((arrival for arrival in result if arrival.at < seconds), key=lambda arrival: arrival.at)


def _bursts(rng: random.Random, seconds: float) -> list[tuple[float, float]]:
    bursts, end = [], 0.0
    while end < seconds:
        start = end + rng.expovariate(1 / CALM_S)
        end = start + RAMP_S + rng.expovariate(1 / BURST_S)
        bursts.append((start, end))
    return bursts


def _session(
    kind: TrafficClass, at: float, images: list[int], keys: itertools.count, rng: random.Random
) -> list[Arrival]:
    """To keep the run short, a prompt has one prefix hash for each turn, where a real one has a few dozen."""
    ends = [(number + 1) * kind.patches // 4 for number in range(len(images))]
    media = tuple(MediaProfile(key, kind.patches, end) for key, end in zip(images, ends, strict=True))
    tokens = sum(ends[-1:])
    prefix_hashes = ((tokens, images[0] | 1 << 48),) if images else ()
    turns = []
    while not turns or rng.random() > 1 / kind.turns:
        tokens += int(rng.lognormvariate(math.log(150), 0.8)) + 1
        prefix_hashes += ((tokens, next(keys)),)
        output = min(int(rng.lognormvariate(math.log(kind.output_tokens), 0.7)) + 1, 2048)
        turns.append(
            Arrival(at, RequestProfile(tokens, max_output=2048, prefix_hashes=prefix_hashes, media=media), output)
        )
        tokens += output
        at += rng.uniform(8, 30)
    return turns
