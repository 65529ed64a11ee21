"""The dispatcher with fake replicas and a fake clock, so every time here is exact."""

import asyncio
import dataclasses
import random
from asyncio import sleep

import pytest

from tests.serve.fleet.fake_fleet import CLOCK, HOP_S, STEP_S, FakeFleet, answer, in_fake_time, request
from vl_engine.errors import RequestError
from vl_engine.protocol.request import Update
from vl_serve.fleet.backend import OverloadedError, UnavailableError
from vl_serve.fleet.dispatcher import LAST_UPDATE_TIMEOUT_S, RETRY_PAUSE_S
from vl_serve.fleet.failover import MAX_DRAINS, MAX_REJECTIONS, QUARANTINE_S
from vl_serve.fleet.queue import POLL_S
from vl_serve.fleet.replica.messages import NO_ATTEMPT

AFTER_TWO_TOKENS = HOP_S + 2.5 * STEP_S
FIRST_ATTEMPT = NO_ATTEMPT + 1


def ids(replica):
    return [received.id for received in replica.received]


# Admission


@in_fake_time
async def test_a_request_is_refused_while_the_backlog_is_over_the_bound_and_admitted_once_it_has_drained():
    fleet = FakeFleet({"a": 4.0}, max_queue_delay_s=2)
    with pytest.raises(OverloadedError) as refusal:
        await fleet.ask(request())
    assert (refusal.value.retry_after_s, fleet.metrics.refusals, fleet["a"].received) == (3, 1, [])
    await sleep(refusal.value.retry_after_s)
    assert await fleet.ask(request()) == answer(request())


@in_fake_time
async def test_held_requests_count_toward_the_bound_by_their_seconds_of_work():
    fleet = FakeFleet({}, max_queue_delay_s=5)
    fleet.add("gone")  # its report gives the rates
    fleet.remove("gone")
    for seed in range(3):
        fleet.dispatcher.admit()
        fleet.start(request(seed, prompt_tokens=2000))
        await sleep(1)
    assert (fleet.metrics.held_requests, fleet.metrics.held_s) == (3, pytest.approx(6.0))
    with pytest.raises(OverloadedError):
        fleet.dispatcher.admit()


@in_fake_time
async def test_held_requests_are_also_bounded_in_number():
    fleet = FakeFleet({}, max_waiting_requests=2)
    streams = [fleet.start(request(seed)) for seed in range(3)]
    await sleep(1)
    fleet.add("a")
    first, second, third = await asyncio.gather(*streams, return_exceptions=True)
    assert (first, second, type(third)) == (answer(request(0)), answer(request(1)), OverloadedError)


@in_fake_time
async def test_a_queue_that_does_not_move_refuses_but_the_wait_for_a_first_replica_is_not_counted():
    fleet = FakeFleet({}, max_queue_delay_s=20)
    fleet.start(request())
    await sleep(25)
    fleet.add("a", backlog_s=10.0)  # it stays over 7 s behind, since it never reports again
    await sleep(12)
    fleet.dispatcher.admit()
    await sleep(2)
    with pytest.raises(OverloadedError):
        fleet.dispatcher.admit()


@in_fake_time
async def test_a_request_that_fails_over_is_not_admitted_again():
    fleet = FakeFleet({"a": 0.0, "b": 2.9}, max_queue_delay_s=1)
    stream = fleet.start(request())
    await sleep(AFTER_TWO_TOKENS)
    fleet["a"].stop("engine")
    assert await stream == answer(request())
    with pytest.raises(OverloadedError):
        fleet.dispatcher.admit()


# Placement


@in_fake_time
async def test_a_request_goes_to_the_shortest_backlog_and_its_record_names_that_replica():
    fleet = FakeFleet({"a": 1.0, "b": 0.2, "c": 2.0})
    record = fleet.telemetry.begin("1", "chat", "model", {})
    assert await fleet.ask(request(n=2), record) == answer(request(n=2))
    assert (ids(fleet["b"]), record.replica) == (["r1"], "b")
    assert CLOCK.monotonic() == pytest.approx(HOP_S + 5 * STEP_S)
    await fleet.assert_nothing_is_held()


@pytest.mark.parametrize("prompt_tokens", [1024, 8192], ids=["hashed inline", "hashed in a thread"])
@in_fake_time
async def test_a_repeated_prompt_returns_to_its_replica_though_that_is_now_the_busier(prompt_tokens):
    fleet = FakeFleet({"a": 0.0})
    await fleet.ask(request(prompt_tokens=prompt_tokens))
    fleet["a"].backlog_s = 0.5
    fleet.add("b")
    await fleet.ask(request(prompt_tokens=prompt_tokens))
    assert (ids(fleet["a"]), ids(fleet["b"])) == (["r1", "r1"], [])


@in_fake_time
async def test_a_load_update_steers_the_next_request_before_any_report():
    fleet = FakeFleet({"a": 0.0, "b": 0.5})
    fleet["a"].backlog_s = 2.0
    fleet["a"].post(NO_ATTEMPT, fleet["a"].load_update())
    await fleet.ask(request())
    assert (ids(fleet["b"]), fleet["a"].aborted) == (["r1"], [])


@in_fake_time
async def test_held_requests_take_a_new_replica_in_order_of_arrival():
    fleet = FakeFleet({"a": 10.0})
    streams = []
    for seed in (3, 1, 4, 2):
        streams.append(fleet.start(request(seed)))
        await sleep(0.033)
    assert (fleet.metrics.held_requests, fleet.bookings()) == (4, {})
    fleet.add("new")
    await sleep(POLL_S + HOP_S)
    assert (ids(fleet["new"]), fleet.metrics.held_requests) == (["r3", "r1", "r4", "r2"], 0)
    await asyncio.gather(*streams)


@in_fake_time
async def test_a_request_that_no_replica_accepts_fails_at_the_timeout():
    fleet = FakeFleet({}, replica_timeout_s=7)
    with pytest.raises(UnavailableError, match="within 7 s"):
        await fleet.ask(request())
    assert CLOCK.monotonic() == pytest.approx(7)
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_the_timeout_does_not_limit_an_accepted_request():
    fleet = FakeFleet({"a": 0.0}, replica_timeout_s=1)
    assert await fleet.ask(request(max_tokens=50)) == answer(request(max_tokens=50))


@in_fake_time
async def test_a_slow_reader_gets_one_merged_update_for_each_choice():
    fleet = FakeFleet({"a": 0.0})
    stream = fleet.dispatcher.stream(request(n=2))
    await anext(stream)
    await sleep(2 * LAST_UPDATE_TIMEOUT_S)
    [rest] = [updates async for updates in stream]
    assert [(update.index, len(update.token_ids), update.finish_reason) for update in rest] == [
        (0, 4, "length"),
        (1, 4, "length"),
    ]


# Bookings


@in_fake_time
async def test_a_burst_is_spread_by_its_bookings_which_end_when_the_replicas_accept():
    fleet = FakeFleet({"a": 0.0, "b": 0.0, "c": 0.0})
    streams = [fleet.start(request(seed, prompt_tokens=500)) for seed in range(6)]
    await sleep(HOP_S / 2)
    assert fleet.bookings() == {"a": 2, "b": 2, "c": 2}
    await sleep(HOP_S)
    assert fleet.bookings() == {}
    await asyncio.gather(*streams)


@in_fake_time
async def test_a_booked_request_counts_once_toward_admission():
    fleet = FakeFleet({"a": 0.0}, max_queue_delay_s=3)
    fleet.start(request(prompt_tokens=2000))
    await sleep(HOP_S / 2)
    fleet.dispatcher.admit()  # 2 s are booked, and as a held request too they would make 4
    fleet.start(request(2, prompt_tokens=2000))
    await sleep(HOP_S / 4)
    with pytest.raises(OverloadedError):
        fleet.dispatcher.admit()


@in_fake_time
async def test_a_request_that_cannot_be_delivered_moves_its_booking_to_another_replica():
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    fleet["a"].reachable = False
    stream = fleet.start(request())
    await sleep(1.5 * HOP_S)
    assert fleet.bookings() == {"b": 1}
    assert await stream == answer(request())
    assert fleet.metrics.failovers == {"death": 0, "drain": 0}


@in_fake_time
async def test_a_router_that_is_still_choosing_books_nothing_for_a_request_that_has_ended():
    fleet = FakeFleet({"a": 10.0})
    stream = fleet.start(request())
    await sleep(1)
    router = asyncio.create_task(fleet.dispatcher.choose_replica(FIRST_ATTEMPT))  # in a task of its own, as in Serve
    await sleep(1)
    stream.cancel()
    fleet.add("b")
    assert await router is None
    await fleet.assert_nothing_is_held()


# Failover


@pytest.mark.parametrize(("how", "cause"), [("crash", "death"), ("engine", "death"), ("drain", "drain")])
@in_fake_time
async def test_a_stream_resumes_on_another_replica_with_no_gap_and_no_repeat(how, cause):
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    record = fleet.telemetry.begin("1", "chat", "model", {})
    stream = fleet.start(request(n=2), record)
    await sleep(AFTER_TWO_TOKENS)
    fleet["a"].stop(how)
    assert await stream == answer(request(n=2))
    [resumed] = fleet["b"].received
    assert [list(choice.output_ids) for choice in resumed.choices] == [[10_000, 10_001], [11_000, 11_001]]
    assert (+fleet.metrics.failovers, record.failovers, record.replica) == ({cause: 1}, 1, "b")
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_a_replica_whose_engine_died_gets_no_request_though_serve_still_lists_it():
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    fleet["a"].stops_for = "r1"
    await fleet.ask(request(1))
    fleet.publish()
    await fleet.ask(request(2))
    assert (ids(fleet["a"]), ids(fleet["b"])) == (["r1"], ["r1", "r2"])


@in_fake_time
async def test_late_tokens_from_the_lost_replica_are_dropped():
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    stream = fleet.start(request())
    await sleep(AFTER_TWO_TOKENS)
    fleet["a"].stop("crash")
    await sleep(STEP_S)
    for attempt_id in (FIRST_ATTEMPT, FIRST_ATTEMPT + 1):
        fleet["a"].post(attempt_id, Update(0, [666]))
    assert await stream == answer(request())


@in_fake_time
async def test_a_stream_whose_last_updates_never_come_fails_over_after_a_timeout():
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    stream = fleet.start(request())
    await sleep(AFTER_TWO_TOKENS)
    fleet["a"].stop("silence")
    assert await stream == answer(request())
    assert CLOCK.monotonic() == pytest.approx(2 * HOP_S + 6 * STEP_S + LAST_UPDATE_TIMEOUT_S)


@in_fake_time
async def test_a_request_that_serve_sends_twice_is_aborted_on_both_replicas_and_resumed():
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    stream = fleet.start(request())
    await sleep(AFTER_TWO_TOKENS)
    assert await fleet.dispatcher.choose_replica(FIRST_ATTEMPT) == "b"
    fleet["b"].post(FIRST_ATTEMPT, fleet["b"].load_update())
    await sleep(HOP_S)
    assert fleet["a"].aborted == fleet["b"].aborted == [FIRST_ATTEMPT]
    assert await stream == answer(request())
    assert ids(fleet["b"]) == ["r1"]
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_each_failover_gets_the_whole_timeout_to_find_a_replica():
    fleet = FakeFleet({"a": 0.0}, replica_timeout_s=2)
    stream = fleet.start(request(max_tokens=50))
    await sleep(3)
    fleet["a"].stop("drain")
    await sleep(1.9)
    fleet.add("b")
    assert await stream == answer(request(max_tokens=50))


# Retries


@pytest.mark.parametrize(("how", "survives"), [("engine", 2), ("drain", MAX_DRAINS)])
@pytest.mark.parametrize("one_more", [False, True])
@in_fake_time
async def test_deaths_and_drains_each_have_their_limit(how, survives, one_more):
    fleet = FakeFleet({"0": 0.0}, max_failovers=2)
    stream = fleet.start(request(max_tokens=100))
    for number in range(survives + one_more):
        await sleep(4 * STEP_S)
        fleet.add(str(number + 1))
        fleet[str(number)].stop(how)
    if one_more:
        with pytest.raises(UnavailableError, match="out of retries"):
            await stream
    else:
        assert await stream == answer(request(max_tokens=100))
    assert fleet.metrics.failovers.total() == survives
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_a_rejected_request_is_retried_elsewhere_after_a_pause_and_uses_no_failover():
    fleet = FakeFleet({"a": 0.0, "b": 0.5, "c": 1.0}, max_failovers=0)
    fleet["a"].rejects = fleet["b"].rejects = True
    assert await fleet.ask(request()) == answer(request())
    assert [len(fleet[name].received) for name in "abc"] == [1, 1, 1]
    assert CLOCK.monotonic() == pytest.approx(3 * HOP_S + 2 * RETRY_PAUSE_S + 5 * STEP_S)
    assert not fleet.metrics.failovers.total()


@in_fake_time
async def test_a_replica_that_cannot_get_an_adapter_passes_its_request_on_even_a_resumed_one_and_stays_in_use():
    fleet = FakeFleet({"a": 0.0, "b": 0.5, "c": 1.0}, max_failovers=1)
    fleet["b"].lacks_adapters = True
    asked = fleet.start(request())
    await asyncio.sleep(2.5 * STEP_S)
    fleet["a"].stop("engine")
    assert await asked == answer(request())
    assert [len(fleet[name].received) for name in "abc"] == [1, 1, 1]
    assert fleet.metrics.failovers.total() == 1 and "b" in fleet.state.table
    await fleet.assert_nothing_is_held()


@pytest.mark.parametrize(
    ("timeout_s", "tries", "message"), [(600, MAX_REJECTIONS + 1, "could take the request"), (1, 4, "within 1 s")]
)
@in_fake_time
async def test_rejections_are_bounded_in_number_and_in_time(timeout_s, tries, message):
    fleet = FakeFleet({"a": 0.0}, replica_timeout_s=timeout_s)
    fleet["a"].rejects = True
    with pytest.raises(UnavailableError, match=message):
        await fleet.ask(request())
    assert len(fleet["a"].received) == tries
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_a_fault_of_the_request_is_passed_on_and_not_retried():
    fleet = FakeFleet({"a": 0.0, "b": 1.0})
    fleet["a"].failure = RequestError("The image is damaged.")
    with pytest.raises(RequestError, match="damaged"):
        await fleet.ask(request())
    assert ids(fleet["b"]) == []
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_a_deployment_that_failed_to_start_is_not_retried():
    async def deliver(attempt_id, request, isolated):
        raise UnavailableError("The engine replicas failed to start.")

    fleet = FakeFleet({})
    fleet.deliver = deliver
    with pytest.raises(UnavailableError, match="failed to start"):
        await fleet.ask(request())
    assert CLOCK.monotonic() == 0


# Cancellation


@pytest.mark.parametrize(("backlog_s", "bookings"), [(10.0, {}), (0.0, {"a": 1})], ids=["held", "booked"])
@in_fake_time
async def test_a_client_that_leaves_before_acceptance_withdraws_its_request(backlog_s, bookings):
    fleet = FakeFleet({"a": backlog_s})
    stream = fleet.start(request())
    await sleep(HOP_S / 2)
    assert (fleet.metrics.held_requests, fleet.bookings()) == (1, bookings)
    stream.cancel()
    await fleet.assert_nothing_is_held()
    assert fleet["a"].received == []


@in_fake_time
async def test_the_next_in_line_moves_up_when_the_first_leaves():
    fleet = FakeFleet({"a": 10.0})
    first, second = fleet.start(request(1)), fleet.start(request(2))
    await sleep(1)
    first.cancel()
    fleet.add("b")
    assert await second == answer(request(2))
    assert ids(fleet["b"]) == ["r2"]


@in_fake_time
async def test_closing_a_stream_aborts_its_request_and_finishing_one_does_not():
    fleet = FakeFleet({"a": 0.0})
    stream = fleet.dispatcher.stream(request(max_tokens=100))
    await anext(stream)
    await stream.aclose()
    await fleet.ask(request(2))
    assert fleet["a"].aborted == [FIRST_ATTEMPT]
    await fleet.assert_nothing_is_held()


@in_fake_time
async def test_a_replica_that_accepts_a_withdrawn_request_is_told_to_abort_it():
    fleet = FakeFleet({"a": 0.0})
    stream = fleet.start(request())
    await sleep(HOP_S / 2)
    stream.cancel()
    await sleep(HOP_S)
    fleet["a"].post(FIRST_ATTEMPT, fleet["a"].load_update())
    assert fleet["a"].aborted == [FIRST_ATTEMPT]


@in_fake_time
async def test_a_send_that_serve_would_repeat_after_the_client_left_is_cancelled():
    async def deliver(attempt_id, request, isolated):
        replica = fleet[await fleet.dispatcher.choose_replica(attempt_id)]
        replica.post(attempt_id, replica.load_update())
        await sleep(1)  # the replica dies before Serve has heard that it accepted
        await FakeFleet.deliver(fleet, attempt_id, request, isolated)

    fleet = FakeFleet({"a": 0.0, "b": 0.0})
    fleet.deliver = deliver
    stream = fleet.start(request())
    await sleep(0.5)
    stream.cancel()
    await sleep(0.5)
    await fleet.assert_nothing_is_held()
    assert fleet["a"].received == fleet["b"].received == []


# Quarantine


@in_fake_time
async def test_a_request_that_kills_two_engines_is_refused_until_its_quarantine_ends():
    fleet = FakeFleet({"a": 0.0, "b": 1.0, "c": 2.0}, max_failovers=9)
    fleet["a"].stops_for = fleet["b"].stops_for = "r1"
    with pytest.raises(UnavailableError, match="out of retries"):
        await fleet.ask(request(1))
    await sleep(QUARANTINE_S - 1)
    with pytest.raises(UnavailableError, match="not accepted again"):
        await fleet.ask(dataclasses.replace(request(1), id="the client's retry"))
    assert await fleet.ask(request(2)) == answer(request(2))
    assert ids(fleet["c"]) == ["r2"]
    await sleep(1)
    assert await fleet.ask(request(1)) == answer(request(1))


@in_fake_time
async def test_a_request_that_got_tokens_from_each_dying_engine_is_not_quarantined():
    fleet = FakeFleet({"a": 0.0, "b": 1.0, "c": 2.0}, max_failovers=1)
    stream = fleet.start(request(max_tokens=20))
    for name in "ab":
        await sleep(4 * STEP_S)
        fleet[name].stop("engine")
    with pytest.raises(UnavailableError, match="out of retries"):
        await stream
    assert await fleet.ask(request(max_tokens=20)) == answer(request(max_tokens=20))


@pytest.mark.parametrize("seed", range(3))
@in_fake_time
async def test_under_random_faults_every_answer_is_whole_and_nothing_stays_held(seed):
    rng, fleet = random.Random(seed), FakeFleet({"0": 0.0, "1": 0.0, "2": 0.0}, max_queue_delay_s=5)
    running, streams = ["0", "1", "2"], {}
    for number in range(200):
        sent = request(number, rng.choice([16, 300, 2000]), rng.randint(1, 20), rng.randint(1, 2))
        streams[fleet.start(sent)] = sent
        await sleep(rng.choice([0, HOP_S / 2, STEP_S]))
        if rng.random() < 0.15:
            rng.choice(list(streams)[-5:]).cancel()
        if rng.random() < 0.08:
            fleet[running.pop(rng.randrange(3))].stop(rng.choice(["crash", "engine", "drain", "silence"]))
            running.append(str(len(fleet.replicas)))
            fleet.add(running[-1], rng.choice([0.0, 4.0]))
    outcomes = await asyncio.gather(*streams, return_exceptions=True)
    for sent, outcome in zip(streams.values(), outcomes, strict=True):
        assert isinstance(outcome, asyncio.CancelledError | OverloadedError | UnavailableError) or outcome == answer(
            sent
        )
    assert {dict, asyncio.CancelledError} <= set(map(type, outcomes)) and fleet.metrics.failovers.total() > 10
    await fleet.assert_nothing_is_held()
