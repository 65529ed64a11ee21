import dataclasses

from tests.serve.fleet.fake_fleet import INFO
from vl_engine.protocol.stats import Counters
from vl_serve.fleet.replica.cost import ReplicaLoad, RequestProfile
from vl_serve.fleet.replica.messages import ReplicaReport
from vl_serve.fleet.state import FleetState


def test_it_routes_to_silent_replicas_and_not_to_dead_ones():
    healthy = ReplicaReport(ReplicaLoad(1000.0), True, INFO, Counters(), 0, 0, 0, b"")
    reports = {"new": None, "up": healthy, "down": dataclasses.replace(healthy, healthy=False)}
    fleet = FleetState()
    fleet.update(reports, 0.0)
    assert [name for name in reports if name in fleet.table] == ["new", "up"]
    assert fleet.reports() == {"up": healthy}
    fleet.mark_dead("up")
    fleet.update(reports, 1.0)  # Serve has not noticed yet
    assert [name for name in reports if name in fleet.table] == ["new"]
    assert fleet.reports() == {}


def test_the_fleets_context_is_the_shortest_of_its_replicas_and_is_kept_while_it_has_none():
    long = ReplicaReport(ReplicaLoad(1000.0), True, INFO, Counters(), 0, 0, 0, b"")
    short = dataclasses.replace(long, info=dataclasses.replace(INFO, max_model_len=1024))
    fleet, contexts = FleetState(), []
    for reports in ({"a": None}, {"a": long, "b": short}, {}, {"a": long}):
        fleet.update(reports, 0.0)
        contexts.append(fleet.max_model_len)
    assert contexts == [None, 1024, 1024, 4096]


def test_a_replica_that_measured_itself_slow_at_start_up_gets_work_until_that_is_confirmed():
    fast = ReplicaReport(ReplicaLoad(1000.0), True, INFO, Counters(requests=100), 0, 0, 0, b"")
    slow = dataclasses.replace(fast, load=ReplicaLoad(1000.0, step_s=0.06, prefill_token_s=25e-5))
    for requests, expected in ((0, {"fast", "slow"}), (100, {"fast"})):
        fleet, chosen = FleetState(seed=0), set()
        fleet.update({"fast": fast, "slow": dataclasses.replace(slow, counters=Counters(requests=requests))}, 0.0)
        for _ in range(20):
            booking = fleet.table.choose(RequestProfile(400), 1000.0)
            chosen.add(booking.replica)
            fleet.table.release(booking)
        assert chosen == expected
