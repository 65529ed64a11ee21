"""Replicas that freeze or leave, requests that kill engines, and the files that requests hold; with a fake clock."""

import asyncio
import dataclasses
from asyncio import sleep

import pytest

from tests.serve.fleet.fake_fleet import CLOCK, HOP_S, STEP_S, FakeFleet, answer, in_fake_time, request
from vl_engine.inputs.media.budget import ByteBudget
from vl_engine.protocol.messages import MediaFile
from vl_engine.protocol.request import Grid, Media, Prompt, Span, Update
from vl_serve.fleet.backend import OverloadedError, UnavailableError
from vl_serve.fleet.dispatcher import ACCEPT_TIMEOUT_S, RETRY_PAUSE_S
from vl_serve.fleet.health import SUSPENSION_S
from vl_serve.fleet.replica.channel import ConnectionEvent
from vl_serve.fleet.replica.messages import NO_ATTEMPT, FileNeeded, ReplicaReport
from vl_serve.fleet.state import FleetState

AFTER_TWO_TOKENS = HOP_S + 2.5 * STEP_S


def with_photo(sent, size):
    photo = Media(b"photo %s" % sent.id.encode(), "image", Grid(1, 4, 4), (56, 56), "the file")
    return dataclasses.replace(sent, prompt=Prompt(sent.prompt.token_ids, (Span(1, photo),), file_bytes=size))


@in_fake_time
async def test_a_silent_replicas_streams_move_and_it_gets_requests_again_once_it_is_heard():
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    stream = fleet.start(request(max_tokens=20))
    await sleep(AFTER_TWO_TOKENS)
    fleet["a"].stop("freeze")
    await sleep(5)
    fleet["a"].post(NO_ATTEMPT, ConnectionEvent.SILENT)
    await sleep(3 * STEP_S)
    assert (fleet["a"].aborted, "a" in fleet.state.table) == ([1], False)
    fleet["a"].post(NO_ATTEMPT, ConnectionEvent.HEARD)
    fleet["a"].post(1, Update(0, [666]))  # what it had made before it read the abort
    assert await stream == answer(request(max_tokens=20))
    assert "a" in fleet.state.table
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_a_booking_that_no_replica_accepts_ends_and_that_replica_is_routable_again_later():
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    fleet["a"].stop("freeze")
    assert await fleet.ask(request()) == answer(request())
    assert CLOCK.monotonic() == pytest.approx(ACCEPT_TIMEOUT_S + RETRY_PAUSE_S + HOP_S + 5 * STEP_S)
    assert "a" not in fleet.state.table
    await sleep(SUSPENSION_S)
    assert "a" in fleet.state.table
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_a_replica_that_accepts_a_request_late_is_routable_again_at_once():
    fleet = FakeFleet({"a": 0.0})
    fleet["a"].stop("freeze")
    stream = fleet.start(request())
    await sleep(ACCEPT_TIMEOUT_S + 0.5)  # too short a pause for its connection to count as silent
    fleet["a"].stop(None)
    fleet["a"].post(1, fleet["a"].load_update())
    assert (await stream, fleet["a"].aborted) == (answer(request()), [1])
    assert CLOCK.monotonic() < ACCEPT_TIMEOUT_S + 2
    await fleet.assert_nothing_is_held()


@pytest.mark.parametrize("unlisted", [False, True])
@in_fake_time
async def test_a_leaving_replica_serves_until_there_is_another_and_then_loses_its_streams_at_once(unlisted):
    fleet = FakeFleet({"a": 0.0})
    fleet["a"].leaving = True
    fleet["a"].post(NO_ATTEMPT, fleet["a"].load_update())
    stream = fleet.start(request(max_tokens=20))
    await sleep(AFTER_TWO_TOKENS)
    fleet.add("b", backlog_s=10.0, replaces="a" if unlisted else None)  # a begun stream is not held behind a backlog
    await sleep(2 * HOP_S)
    assert [len(resumed.choices[0].output_ids) for resumed in fleet["b"].received] == [2]
    assert await stream == answer(request(max_tokens=20))
    assert (+fleet.metrics.failovers, fleet["a"].aborted) == ({"drain": 1}, [1])


@pytest.mark.parametrize("fatal", [0, 3, 6])
@in_fake_time
async def test_only_the_request_that_kills_engines_is_quarantined_and_its_neighbours_are_answered(fatal):
    fleet = FakeFleet({"0": 0.0}, max_failovers=1)
    fleet["0"].stops_for = f"r{fatal}"
    streams = [fleet.start(request(seed)) for seed in range(7)]
    for name in "12":
        await sleep(2)
        fleet.add(name)
        fleet[name].stops_for = f"r{fatal}"
    outcomes = await asyncio.gather(*streams, return_exceptions=True)
    assert isinstance(outcomes.pop(fatal), UnavailableError)
    assert outcomes == [answer(request(seed)) for seed in range(7) if seed != fatal]
    with pytest.raises(UnavailableError, match="not accepted again"):
        await fleet.ask(request(fatal))
    assert await fleet.ask(request(1)) == answer(request(1))
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_a_file_goes_to_a_replica_only_when_it_asks():
    fleet, sent = FakeFleet({"a": 0.0}), with_photo(request(), 100)
    stream = fleet.start(sent)
    await sleep(AFTER_TWO_TOKENS)
    assert ([media.source for media in fleet["a"].received[0].prompt.media], fleet["a"].files) == ([None], [])
    fleet["a"].post(1, FileNeeded(b"photo r1"))
    assert fleet["a"].files == [MediaFile(b"photo r1", "the file")]
    await stream


@in_fake_time
async def test_downloads_are_bounded_by_held_files_with_room_kept_for_a_light_tenant_and_uploads_are_not_refused():
    fleet = FakeFleet({"a": 0.0}, max_held_media_bytes=800)

    def read(tenant, uploaded=False):
        with fleet.dispatcher.admission.reading_files(tenant, uploaded):
            ByteBudget(1000).spend(100, "image")

    streams = [fleet.start(with_photo(request(seed, tenant="flood"), 100)) for seed in range(7)]
    await sleep(AFTER_TWO_TOKENS)
    assert fleet.metrics.held_media_bytes == 700
    with pytest.raises(OverloadedError, match="max_held_media_bytes"):
        read("flood")
    read("light")
    read("flood", uploaded=True)
    streams.append(fleet.start(with_photo(request(7, tenant="flood"), 100)))
    await asyncio.gather(*streams)
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_during_an_update_an_ingress_uses_only_the_replicas_of_its_own_checkpoint():
    state, report = FleetState(checkpoint="new"), FakeFleet({"a": 0.0})["a"].report()
    state.update({name: dataclasses.replace(report, checkpoint=name) for name in ("old", "new")}, 0.0)
    assert ("old" in state.table, "new" in state.table) == (False, True)


@in_fake_time
async def test_a_report_of_another_release_is_not_unpickled():
    report = FakeFleet({"a": 0.0})["a"].report()
    assert ReplicaReport.from_routing_stats(report.routing_stats()) == report
    for values in ({"report": "as 0.1.0 sends it"}, {"protocol": 1, "pickled_report": b"no pickle"}):
        with pytest.raises(ValueError, match="another release"):
            ReplicaReport.from_routing_stats(values)
