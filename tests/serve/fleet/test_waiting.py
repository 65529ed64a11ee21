"""By default a request waits for its turn, however long that takes; with a fake clock."""

import asyncio
from asyncio import sleep

import pytest

from tests.serve.fleet.fake_fleet import CLOCK, HOP_S, FakeFleet, answer, in_fake_time, request
from vl_serve.fleet import queue
from vl_serve.fleet.backend import OverloadedError, UnavailableError
from vl_serve.fleet.byte_semaphore import ByteSemaphore


@pytest.fixture(autouse=True)
def slow_polls(monkeypatch):
    monkeypatch.setattr(queue, "POLL_S", 5.0)  # so that a simulated quarter of an hour passes quickly


@in_fake_time
async def test_1600_pages_of_one_key_wait_out_a_long_backlog_and_are_all_answered():
    fleet = FakeFleet({"a": 900.0})
    pages = [request(seed, prompt_tokens=200, max_tokens=1, tenant="ocr") for seed in range(1600)]
    streams = list(map(fleet.start, pages))
    await sleep(900)
    assert fleet.metrics.held_requests == 1600
    fleet["a"].backlog_s = 0.0
    fleet.publish()
    assert await asyncio.gather(*streams) == list(map(answer, pages))
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_a_burst_of_small_requests_is_sent_no_faster_than_the_replica_accepts_it():
    fleet = FakeFleet({"a": 0.0})
    burst = [request(seed, prompt_tokens=1, max_tokens=1) for seed in range(200)]
    streams = list(map(fleet.start, burst))
    await sleep(HOP_S / 2)
    assert fleet.bookings() == {"a": 64}
    assert await asyncio.gather(*streams) == list(map(answer, burst))


@in_fake_time
async def test_the_timeout_for_a_replica_counts_from_when_the_last_one_went():
    fleet = FakeFleet({"a": 900.0}, replica_timeout_s=100)
    stream = fleet.start(request())
    await sleep(250)
    fleet.remove("a")
    with pytest.raises(UnavailableError, match="within 100 s"):
        await stream
    assert CLOCK.monotonic() == pytest.approx(350)
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_the_tokens_of_waiting_prompts_are_bounded():
    fleet = FakeFleet({}, max_waiting_tokens=250)
    streams = [fleet.start(request(seed, prompt_tokens=100)) for seed in range(4)]
    await sleep(1)
    fleet.add("a")
    outcomes = await asyncio.gather(*streams, return_exceptions=True)
    assert [isinstance(outcome, OverloadedError) for outcome in outcomes] == [False, False, False, True]


@in_fake_time
async def test_bytes_are_handed_out_in_order_with_room_kept_for_a_light_tenant():
    semaphore, began = ByteSemaphore(800), {}

    async def hold(name, tenant, size):
        async with semaphore.hold(tenant, size):
            began[name] = round(CLOCK.monotonic())
            await sleep(10)

    sizes = {"first": 400, "leaves": 700, "large": 700, "small": 100}
    tasks = {name: asyncio.create_task(hold(name, "flood", size)) for name, size in sizes.items()}
    await sleep(1)
    tasks.pop("leaves").cancel()
    await asyncio.gather(hold("light", "other", 100), *tasks.values())
    assert began == {"first": 0, "light": 1, "large": 11, "small": 21}
