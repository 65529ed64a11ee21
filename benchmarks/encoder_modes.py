"""The two encoder modes on two CPU ranks: the time to encode a batch, and the bytes that the ranks exchange.

    python -m benchmarks.encoder_modes CHECKPOINT

The bytes are the sizes of rank 0's collectives' results, and of the pixels that it shares with the other rank.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.machine import describe_machine
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import load_model
from vl_engine.config.settings import EngineSettings
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.parallel import TensorParallelGroup, TensorParallelRank
from vl_engine.planning.limits import DeviceMemory, decide_limits
from vl_engine.protocol.step import EncoderBatch, EncoderItem, StepPlan
from vl_engine.worker.executor import Executor, follow
from vl_engine.worker.worker import Worker
from vl_kernels import select_kernels

HEIGHT, WIDTH = 672, 896
ROUNDS = 5


def start_rank(folder: str, rank: int, mode: str, store: Path) -> Worker:
    torch.set_num_threads(1)
    checkpoint, device = Checkpoint(folder), torch.device("cpu")
    group = TensorParallelGroup.join(TensorParallelRank(rank, 2, mode == "weights"), device, store)
    model = load_model(checkpoint, HostDeviceCopier(device), torch.float32, partial(select_kernels, device), group)
    return Worker(model, decide_limits(checkpoint, EngineSettings(model=folder), DeviceMemory(False, 0, 0)), pages=1)


def run_follower(folder: str, mode: str, store: Path, leader: Connection) -> None:
    follow(start_rank(folder, 1, mode, store), leader)


def count_traffic(sizes: list[int]) -> None:
    def counting(collective: Callable) -> Callable:
        def counted(group: TensorParallelGroup, x: torch.Tensor) -> torch.Tensor:
            sizes.extend([x.nbytes] * (group.tp.size > 1))
            return collective(group, x)

        return counted

    for name in ("all_reduce", "all_gather"):
        setattr(TensorParallelGroup, name, counting(getattr(TensorParallelGroup, name)))


def measure(executor: Executor, images: int, sizes: list[int]) -> str:
    clip, tokens = torch.randint(256, (1, HEIGHT, WIDTH, 3), dtype=torch.uint8), HEIGHT * WIDTH // 28**2
    items, seconds = [EncoderItem(bytes([n]), tokens, n % executor.encoders) for n in range(images)], []
    blocks = range(executor.model.config.vision.depth)
    for _ in range(1 + ROUNDS):
        sizes.clear()
        started = time.perf_counter()
        executor.execute(StepPlan(encoder=EncoderBatch(items, blocks, {item.key: clip for item in items})))
        seconds.append(time.perf_counter() - started)
    pixels = clip.nbytes * sum(executor.encoders == 1 or item.rank == 1 for item in items)
    return (
        f"{statistics.median(seconds[1:]) * 1e3:.0f} ms, {len(sizes)} collectives of {sum(sizes) / 1e6:.1f} MB in all, "
        f"{pixels / 1e6:.1f} MB of pixels"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    folder, sizes = parser.parse_args().checkpoint, []
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    count_traffic(sizes)
    print(describe_machine())
    for mode in ("data", "weights"):
        with tempfile.TemporaryDirectory() as scratch:
            (ours, theirs), store = multiprocessing.Pipe(), Path(scratch, "store")
            follower = multiprocessing.get_context("spawn").Process(
                target=run_follower, args=(folder, mode, store, theirs), daemon=True
            )
            follower.start()
            executor = Executor(start_rank(folder, 0, mode, store), [ours])
            for images in (1, 2, 4):
                print(f"{mode:>7}, {images} x {WIDTH}x{HEIGHT}: {measure(executor, images, sizes)}")
            follower.kill()
            torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
