"""A replica that answers while its engine hangs; with a fake clock."""

from asyncio import sleep

import pytest

from tests.serve.routing.fake_fleet import HOP_S, STEP_S, FakeFleet, answer, in_fake_time, request
from vl_serve.replicas.messages import NO_ATTEMPT, EngineHung
from vl_serve.replicas.watchdog import TICK_S, Watchdog
from vl_serve.routing.backend import UnavailableError
from vl_serve.routing.settings import FleetSettings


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
    fleet["a"].post(1, EngineHung())
    await sleep(5)
    assert fleet["a"].aborted == []
    fleet.add("b")
    fleet["a"].post(1, EngineHung())
    assert await stream == answer(request(max_tokens=20))
    assert (+fleet.metrics.failovers, fleet["a"].aborted) == ({"death": 1}, [1])


@in_fake_time
async def test_a_request_that_hangs_two_engines_does_not_reach_a_third():
    fleet = FakeFleet({"a": 0.0, "b": 1.0, "c": 2.0})
    stream = fleet.start(request())
    for attempt, name, verdict in ((1, "a", None), (2, "b", "culprit")):
        await sleep(2 * HOP_S)
        set_hung(fleet[name], True)
        fleet[name].post(attempt, EngineHung(verdict))
    with pytest.raises(UnavailableError):
        await stream
    with pytest.raises(UnavailableError, match="not accepted again"):
        await fleet.ask(request())
    assert fleet["c"].received == []


@pytest.mark.parametrize(
    ("watchdog", "busy_shares", "hung_after_s"),
    [
        pytest.param({"on_gpu": False}, [0.0], 3.0, id="a stopped rank"),
        pytest.param({"on_gpu": True}, [1.0, 0.0], 3.0, id="a rank that waits for a stopped one"),
        pytest.param({"on_gpu": True}, [1.0], 9.0, id="a kernel that never ends"),
        pytest.param({"on_gpu": True, "hang_timeout_s": 20}, [1.0], 60.0, id="long steps are expected"),
        pytest.param({"on_gpu": False}, [0.1], None, id="a long step on a crowded CPU"),
    ],
)
def test_a_hang_is_told_from_a_long_step(watchdog, busy_shares, hung_after_s):
    watchdog, hung_at = Watchdog(**{"hang_timeout_s": FleetSettings().hang_timeout_s} | watchdog), []
    for tick in range(201):
        watchdog.tick(tick == 0, {pid: share * tick * TICK_S for pid, share in enumerate(busy_shares)})
        if watchdog.hung:
            hung_at.append(tick * TICK_S)
    assert (min(hung_at, default=None), watchdog.late_s) == (hung_after_s, 100.0)
    watchdog.tick(True, {})
    assert (watchdog.hung, watchdog.late_s) == (False, 0.0)
