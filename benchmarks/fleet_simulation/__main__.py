"""Compares our router and autoscaler with power-of-two routing and request-count scaling at their best settings."""

import argparse
import dataclasses
import itertools
import math
import random
import statistics
import time
from array import array

from benchmarks.fleet_simulation.fleet import (
    LATE_S,
    NEW_NODE_S,
    WARM_NODE_S,
    Policies,
    SimulatedFleet,
    SimulationResult,
    warm_up_s,
)
from benchmarks.fleet_simulation.traffic import arrivals
from vl_engine.protocol.prefix import PAGE_SIZE, is_advertised
from vl_serve.fleet.replica.cost import MediaProfile, ReplicaLoad, RequestProfile
from vl_serve.fleet.table import RoutingTable

FULL_SEARCH_UP_TO = 32  # a larger fleet tries only the settings that did best on the largest of these
GRID = [
    Policies(False, target_ongoing_requests=target, look_back_period_s=look_back, downscale_delay_s=delay)
    for target, look_back, delay in itertools.product((1, 3, 5, 8, 12, 18), (4, 10, 30), (30, 300))
]


# For starts of 6 to 10 minutes, stock may also keep its replicas for half an hour.
SLOW_GRID = [
    Policies(False, target_ongoing_requests=target, look_back_period_s=10, downscale_delay_s=delay)
    for target, delay in itertools.product((1, 3, 5, 8), (300, 1800))
]
SLOW_VARIANTS = {
    "ours, `downscale_delay_starts` 0": Policies(downscale_delay_starts=0),
    "ours, `warm_headroom` 0.5": Policies(warm_headroom=0.5),
}


def compare(
    size: int, seconds: float, seed: int, grid: list[Policies], start_s: tuple[float, float] = WARM_NODE_S
) -> tuple[dict[str, SimulationResult], list[Policies]]:
    """The figures by row name, and the stock settings worth trying on a larger fleet."""
    traffic = arrivals(size, seconds, seed)

    def run(policies: Policies) -> SimulationResult:
        return SimulatedFleet(size, policies, seed, start_s).run(traffic)

    ours = run(Policies())
    # The stock policies get at least our GPU-hours: each setting also runs capped just above our mean replica count.
    cap = math.ceil(ours.gpu_hours * 3600 / (seconds - warm_up_s(start_s)))
    free = {policies: run(policies) for policies in grid}
    capped = {policies: run(dataclasses.replace(policies, max_share=cap / size)) for policies in grid}
    budget = max(result.gpu_hours for result in capped.values())
    affordable = [
        (policies, result) for policies, result in [*capped.items(), *free.items()] if result.gpu_hours <= budget
    ]
    equal = min(affordable, key=lambda pair: pair[1].p99_s)
    fastest = min(free.items(), key=lambda pair: (round(pair[1].p99_s, 1), pair[1].gpu_hours))
    cheapest = min(free, key=lambda policies: free[policies].gpu_hours)
    rows = {"ours": ours, "stock, best at our cost": equal[1], "stock, best at any cost": fastest[1]}
    if start_s == NEW_NODE_S:
        rows |= {name: run(policies) for name, policies in SLOW_VARIANTS.items()}
    elif size <= FULL_SEARCH_UP_TO:
        rows["our autoscaler, stock router"] = run(Policies(our_router=False))
    return rows, list(dict.fromkeys([equal[0], fastest[0], cheapest]))


def decision_seconds(replicas: int, seed: int) -> list[float]:
    """The times of routing two-image conversations among replicas that each report 4,000 fingerprints."""
    rng, table = random.Random(seed), RoutingTable(seed)
    lengths = [(page + 1) * PAGE_SIZE for page in range(6000 // PAGE_SIZE) if is_advertised(page)]
    system_prompt = rng.getrandbits(56)
    table.set_replicas([str(number) for number in range(replicas)])
    profiles = []
    for number in range(replicas):
        prefix_hashes = tuple(zip(lengths, [system_prompt, *(rng.getrandbits(56) for _ in lengths[1:])], strict=True))
        media = tuple(MediaProfile(rng.getrandbits(56), 10_764, end) for end in (2700, 5400))
        profiles.append(RequestProfile(6000, max_output=256, prefix_hashes=prefix_hashes, media=media))
        cached = array("Q", [*profiles[-1].fingerprints, *(rng.getrandbits(56) for _ in range(4000))])
        table.set_load(str(number), ReplicaLoad(backlog_s=rng.random(), sequences=rng.randrange(64)))
        table.set_cached(str(number), cached.tobytes(), 0.0)
    times = []
    for profile in rng.choices(profiles, k=2000):
        start = time.perf_counter()
        booking = table.choose(profile, 0.0)
        times.append(time.perf_counter() - start)
        table.release(booking)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 32, 128, 512], help="max_replicas of each fleet")
    parser.add_argument("--seconds", type=float, default=1500, help="of simulated traffic")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--new-nodes", action="store_true", help="a replica starts in 6 to 10 minutes, not in 60 s")
    args = parser.parse_args()
    start_s, grid = (NEW_NODE_S, SLOW_GRID) if args.new_nodes else (WARM_NODE_S, GRID)
    if args.seconds <= 2 * warm_up_s(start_s):
        parser.error(f"--seconds must be above {2 * warm_up_s(start_s):g}")

    print(
        f"| Max replicas | Policies | Median TTFT (s) | P99 TTFT (s) | Over {LATE_S:g} s | GPU-hours | Peak replicas |"
    )
    print("|---" * 7 + "|")
    best = grid
    for size in sorted(args.sizes):
        if size <= FULL_SEARCH_UP_TO:
            rows, best = compare(size, args.seconds, args.seed, grid, start_s)
        else:
            rows, _ = compare(size, args.seconds, args.seed, best, start_s)
        for name, (median_s, p99_s, late, gpu_hours, peak) in rows.items():
            figures = f"{median_s:.2f} | {p99_s:.2f} | {late:.1%} | {gpu_hours:.1f} | {peak}"
            print(f"| {size} | {name} | {figures} |", flush=True)
    times = decision_seconds(max(args.sizes), args.seed)
    median_us, p99_us = statistics.median(times) * 1e6, statistics.quantiles(times, n=100)[-1] * 1e6
    print(f"\nA routing decision among {max(args.sizes)} replicas: median {median_us:.0f} µs, P99 {p99_us:.0f} µs")


if __name__ == "__main__":
    main()
