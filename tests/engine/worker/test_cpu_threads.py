import os

import pytest

from testbed.harness import Harness, greedy, user
from vl_engine.config.settings import EngineSettings
from vl_engine.worker import cpu_threads
from vl_engine.worker.cpu_threads import CpuSample, threads_for
from vl_engine.worker.devices import claim_device


@pytest.mark.parametrize(
    "cores, most, own, others, threads",
    [
        (2, 2, 2, 0, 2),
        (2, 2, 1.8, 0.2, 2),
        (2, 2, 1.33, 0.67, 1),  # three threads share two cores
        (2, 2, 1, 1, 1),
        (2, 2, 1, 0, 2),  # the other process has gone
        (2, 2, 0.3, 1.7, 1),
        (16, 8, 8, 4, 8),
        (16, 16, 13, 3, 13),
        (16, 16, 0.05, 15, 2),  # the engine was idle
        (16, 16, 0.05, 0, 16),
    ],
)
def test_the_engine_takes_the_cores_that_others_leave(cores, most, own, others, threads):
    before, after = CpuSample(5, 5, 5, cores), CpuSample(7, 5 + 2 * own, 5 + 2 * (own + others), cores)
    assert threads_for(before, after, current=2, most=most) == threads


def test_steps_give_up_a_thread_beside_a_busy_process_and_take_it_back(tiny_checkpoint, monkeypatch):
    counts, clock, busy = [2], [0, 0], [1]

    def sample():
        clock[:] = clock[0] + 1, clock[1] + 1 + busy[0]
        return CpuSample(clock[0] - 10**6, clock[0], clock[1], 2)

    assert cpu_threads.sample_cpu().everyone > 0
    monkeypatch.setattr(cpu_threads, "sample_cpu", sample)
    monkeypatch.setattr("torch.get_num_threads", lambda: counts[-1])
    monkeypatch.setattr("torch.set_num_threads", counts.append)
    harness = Harness(tiny_checkpoint)
    harness.answer([user("Hello")], greedy(3))
    busy[0] = 0
    harness.answer([user("Hello")], greedy(3))
    assert counts == [2, 1, 2]


@pytest.mark.parametrize(
    "quota, ranks, chosen, threads",
    [("max", 1, None, 32), ("400000", 1, None, 4), ("400000", 2, None, 2), ("50000", 2, None, 1), ("400000", 1, 8, 8)],
)
def test_the_engine_keeps_within_a_containers_quota_unless_told_otherwise(
    monkeypatch, tmp_path, quota, ranks, chosen, threads
):
    """The host has 32 cores of two threads each. The quota is in microseconds of every 100,000."""
    limit, counts = tmp_path / "cpu.max", []
    limit.write_text(f"{quota} 100000\n")
    monkeypatch.setattr("vl_engine.cores._CPU_MAX", limit)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr("torch.get_num_threads", lambda: chosen or 32)
    monkeypatch.setattr("torch.set_num_threads", counts.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", str(chosen))
    claim_device(EngineSettings(model="demo", device="cpu", tensor_parallel_size=ranks), 0)
    assert counts == [threads]
