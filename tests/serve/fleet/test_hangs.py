"""A replica that answers while its engine hangs; with a fake clock."""

from asyncio import sleep

import pytest

from tests.serve.fleet.fake_fleet import HOP_S, STEP_S, FakeFleet, answer, in_fake_time, request
from vl_engine.protocol.stats import EngineStats, Rates
from vl_serve.fleet.replica.actor import _OpenRequest
from vl_serve.fleet.replica.cost import MediaProfile, RequestProfile
from vl_serve.fleet.replica.messages import NO_ATTEMPT, EngineHung
from vl_serve.fleet.replica.meter import LoadMeter
from vl_serve.fleet.replica.watchdog import TICK_S, Watchdog
from vl_serve.fleet.settings import FleetSettings


def set_hung(replica, hung):
    replica.stop("freeze" if hung else None)
    replica.hung = hung
    replica.post(NO_ATTEMPT, replica.load_update())


@in_fake_time
async def test_a_hung_replica_gets_no_request_until_it_recovers_and_an_older_report_does_not_bring_it_back():
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    older = {name: fleet[name].report() for name in "ab"}
    await sleep(1)
    set_hung(fleet["a"], True)
    fleet.dispatcher.update_replicas(older)
    for seed in range(5):
        assert await fleet.ask(request(seed)) == answer(request(seed))
    assert (fleet["a"].received, len(fleet.state.table)) == ([], 1)
    set_hung(fleet["a"], False)
    assert len(fleet.state.table) == 2


@in_fake_time
async def test_an_ingress_with_no_connection_to_a_hung_replica_learns_of_it_from_its_report():
    fleet = FakeFleet({"a": 0.0, "b": 0.0})
    await sleep(1)
    fleet["a"].hung = True
    fleet.publish()
    assert list(fleet.state.reports()) == ["b"]


@in_fake_time
async def test_a_hung_replicas_stream_stays_until_there_is_another_replica_and_then_moves():
    fleet = FakeFleet({"a": 0.0})
    stream = fleet.start(request(max_tokens=20))
    await sleep(HOP_S + 2.5 * STEP_S)
    set_hung(fleet["a"], True)
    fleet["a"].post(1, EngineHung(3.0))
    await sleep(5)
    assert fleet["a"].aborted == []
    fleet.add("b")
    fleet["a"].post(1, EngineHung(3.0))
    assert await stream == answer(request(max_tokens=20))
    assert (+fleet.metrics.failovers, fleet["a"].aborted) == ({"drain": 1}, [1])


@in_fake_time
async def test_leaving_silent_engines_costs_no_failover_and_quarantines_nobody():
    fleet = FakeFleet({"a": 0.0, "b": 1.0, "c": 2.0}, max_failovers=0)
    stream = fleet.start(request())
    for attempt, name in ((1, "a"), (2, "b")):
        await sleep(2 * HOP_S)
        set_hung(fleet[name], True)
        fleet[name].post(attempt, EngineHung(9.0))
    assert await stream == await fleet.ask(request()) == answer(request())
    assert +fleet.metrics.failovers == {"drain": 2}


@pytest.mark.parametrize(
    ("state", "stays"),
    [
        ({"submitted": True}, True),
        ({"submitted": True, "output_tokens": 1}, False),
        ({"submitted": True, "came_in_silence": True}, False),
        ({}, False),
    ],
)
def test_only_a_request_that_may_be_the_cause_stays_on_a_silent_engine(state, stays):
    assert _OpenRequest("id", 1, None, 1, None, **state).may_have_caused_stall == stays


def test_a_steps_estimate_takes_all_waiting_pictures_but_only_one_steps_tokens():
    meter, stats = LoadMeter(8), EngineStats(Rates(1.0, 0.01, 0.1, 0.0), kv_tokens=10**6)
    meter.add("heavy", RequestProfile(10_000, media=(MediaProfile(1, 500, 200),)), stats)
    assert meter.longest_step_s(stats, 100) == pytest.approx(1 + 5 + 10)


@pytest.mark.parametrize(
    ("watchdog", "busy_shares", "hung_after_s"),
    [
        pytest.param({"on_gpu": False}, [0.0], 3.0, id="a stopped rank"),
        pytest.param({"on_gpu": True}, [1.0, 0.0], 3.0, id="a rank that waits for a stopped one"),
        pytest.param({"on_gpu": True}, [1.0], 9.0, id="a kernel that never ends"),
        pytest.param({"on_gpu": True, "hang_timeout_s": 20}, [1.0], 60.0, id="long steps are expected"),
        pytest.param({"on_gpu": False}, [0.1], None, id="a long step on a crowded CPU"),
        pytest.param({"on_gpu": False}, [2.0], 30.0, id="a CPU engine that spins"),
        pytest.param({"on_gpu": False, "step_s": 12}, [2.0], 60.0, id="a CPU engine that spins in a heavy step"),
        pytest.param({"on_gpu": True, "step_s": 4}, [1.0], 20.0, id="a heavy step on a GPU"),
    ],
)
def test_a_hang_is_told_from_a_long_step(watchdog, busy_shares, hung_after_s):
    watchdog = dict(watchdog)
    step_s = watchdog.pop("step_s", 0.0)
    watchdog, hung_at = Watchdog(**{"hang_timeout_s": FleetSettings().hang_timeout_s} | watchdog), []
    for tick in range(201):
        watchdog.tick(tick == 0, {pid: share * tick * TICK_S for pid, share in enumerate(busy_shares)}, step_s)
        if watchdog.hung:
            hung_at.append(tick * TICK_S)
    assert (min(hung_at, default=None), watchdog.late_s) == (hung_after_s, 100.0)
    watchdog.tick(True, {})
    assert (watchdog.hung, watchdog.late_s) == (False, 0.0)
