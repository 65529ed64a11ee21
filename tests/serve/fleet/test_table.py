from array import array
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vl_engine.protocol.request import Choice, Grid, Media, Prompt, Request, Span
from vl_engine.sampling_params import SamplingParams
from vl_serve.fleet.replica.cost import AdapterProfile, ReplicaLoad, RequestProfile
from vl_serve.fleet.table import HOLD_S, MAX_AGE_S, RoutingTable

NOW = 1000.0
GRID = Grid(1, 100, 100)
COLD_S = GRID.patches * ReplicaLoad().patch_s + (GRID.tokens + 60) * ReplicaLoad().prefill_token_s


def profile(image=None, system=1, turns=1):
    """A prompt of 32 system tokens, an image if one is named, and 28 tokens for each turn."""
    spans = (Span(32, Media(image.encode() * 32, "image", GRID, (1400, 1400), None)),) if image else ()
    prompt = Prompt([system] * 32 + [9] * (GRID.tokens if image else 0) + [5] * 28 * turns, spans)
    return RequestProfile.of(Request("r", prompt, SamplingParams(), (Choice(0, 0),)))


def fleet(seed=0, **backlogs):
    table = RoutingTable(seed)
    table.set_replicas(list(backlogs))
    for name, backlog_s in backlogs.items():
        table.set_load(name, ReplicaLoad(NOW, backlog_s))
    return table


def report(table, name, fingerprints, at=NOW):
    table.set_cached(name, array("Q", fingerprints).tobytes(), at)


def test_the_shortest_backlog_wins_though_it_has_the_most_requests():
    table = fleet(a=1.0, b=0.0)
    table.set_load("b", ReplicaLoad(NOW, 0.05, sequences=100))
    assert table.choose(profile(), NOW).replica == "b"


def test_a_follow_up_goes_to_the_replica_with_its_prefix_and_is_costed_as_cached():
    table = fleet(a=0.0, b=0.05, c=0.0)
    report(table, "b", profile("x").fingerprints)
    booking = table.choose(profile("x", turns=2), NOW)
    assert booking.replica == "b"
    assert booking.prefill_s == pytest.approx(28 * ReplicaLoad().prefill_token_s)


def test_an_image_is_found_under_another_system_prompt_and_saves_only_its_encoding():
    table = fleet(a=0.0, b=0.0)
    report(table, "a", profile("x").fingerprints)
    report(table, "b", profile("x").fingerprints)
    booking = table.choose(profile("x", system=2), NOW)
    assert booking.prefill_s == pytest.approx(COLD_S - GRID.patches * ReplicaLoad().patch_s)


def test_a_sliding_window_goes_to_the_replica_with_most_of_its_frame_pairs():
    def window(first):
        keys = tuple(bytes([pair]) * 32 for pair in range(first, first + 4))
        video = Media(b"%d" % first * 32, "video", GRID._replace(t=4), (1400, 1400), None, piece_keys=keys)
        prompt = Prompt([9] * video.grid.tokens, (Span(0, video),))
        return RequestProfile.of(Request("r", prompt, SamplingParams(), (Choice(0, 0),)))

    table, rates = fleet(a=0.0, b=0.02, c=0.0), ReplicaLoad()
    report(table, "a", window(0).fingerprints)
    report(table, "b", window(2).fingerprints)
    booking = table.choose(window(3), NOW)
    assert booking.replica == "b"
    assert booking.prefill_s == pytest.approx(GRID.patches * rates.patch_s + 4 * GRID.tokens * rates.prefill_token_s)
    assert window(3).media[0].missing_patches(window(2).fingerprints) == GRID.patches


def test_another_image_of_the_same_size_shares_only_the_system_prompt():
    table = fleet(a=0.0)
    report(table, "a", profile("x").fingerprints)
    assert table.choose(profile("y"), NOW).prefill_s == pytest.approx(COLD_S - 32 * ReplicaLoad().prefill_token_s)


def test_a_hot_image_spreads_once_its_replica_is_further_behind_than_the_image_costs():
    for backlog_s, expected in ((COLD_S, "hot"), (4 * COLD_S, "cold")):
        table = fleet(hot=backlog_s, cold=0.0)
        report(table, "hot", profile("x").fingerprints)
        assert table.choose(profile("x"), NOW).replica == expected


def test_an_eviction_shows_in_the_next_report():
    table = fleet(a=0.05, b=0.0)
    report(table, "a", profile("x").fingerprints)
    report(table, "a", profile("y", system=2).fingerprints)
    booking = table.choose(profile("x"), NOW)
    assert (booking.replica, booking.prefill_s) == ("b", pytest.approx(COLD_S))


def test_a_request_just_sent_counts_as_cached_until_a_later_report_denies_it():
    table = fleet(a=0.0)
    table.release(table.choose(profile("x"), NOW))
    report(table, "a", [], at=NOW + 0.1)
    assert table.choose(profile("x"), NOW).prefill_s == 0
    report(table, "a", [], at=NOW + 60)
    assert table.choose(profile("x"), NOW + 60).prefill_s == pytest.approx(COLD_S)


def test_a_burst_spreads_evenly_over_replicas_that_have_never_reported():
    table = RoutingTable(0)
    table.set_replicas(["a", "b", "c"])
    placed = Counter(table.choose(profile(image, system=ord(image)), NOW).replica for image in "abcdefghijkl")
    assert placed == {"a": 4, "b": 4, "c": 4}


def test_ingresses_with_the_same_table_pick_different_replicas():
    idle = dict.fromkeys("abcdefghijklmnop", 0.0)
    assert len({fleet(seed, **idle).choose(profile("x"), NOW).replica for seed in range(16)}) >= 8


def test_a_backlog_drains_with_time_but_not_while_a_replica_stays_silent():
    table = fleet(a=10.0)
    assert table.least_wait_s(NOW + 1) == pytest.approx(9.0)
    assert table.least_wait_s(NOW + 600) == pytest.approx(10.0 - MAX_AGE_S)


def test_a_late_report_does_not_overwrite_a_newer_load_update():
    table = fleet(a=2.0)
    table.set_load("a", ReplicaLoad(NOW - 1, 0.0))
    assert table.least_wait_s(NOW) == 2.0


@pytest.mark.parametrize("full", [{"sequences": 300}, {"kv_demand": 1.3e6, "sequences": 1}])
def test_a_replica_with_no_room_loses_to_one_with_a_backlog(full):
    table = fleet(a=0.0, b=0.2)
    table.set_load("a", ReplicaLoad(NOW, **full))
    assert table.choose(profile(), NOW).replica == "b"


def test_requests_are_held_while_every_replica_is_far_behind_and_take_a_new_one():
    table = fleet(a=HOLD_S + 1)
    assert table.choose(profile(), NOW) is None
    table.set_replicas(["a", "new"])
    assert table.choose(profile(), NOW).replica == "new"


def test_a_request_of_any_size_is_placed_whenever_a_small_one_would_be():
    table = fleet(a=0.0)
    table.set_load("a", ReplicaLoad(NOW, sequences=10, kv_demand=9e5, output_tokens=1e5))
    assert table.choose(RequestProfile(tokens=900_000, choices=128), NOW).replica == "a"


def test_an_avoided_replica_is_used_only_when_it_is_the_last():
    assert fleet(a=0.0, b=1.0).choose(profile(), NOW, avoid={"a"}).replica == "b"
    assert fleet(a=0.0).choose(profile(), NOW, avoid={"a", "gone"}).replica == "a"


@given(st.lists(st.tuples(st.sets(st.sampled_from("abcdefghij")), st.sampled_from("xyz")), max_size=12))
def test_a_replica_never_inherits_the_cache_or_the_bookings_of_one_that_left(rounds):
    table, holders, bookings = RoutingTable(0), {image: set() for image in "xyz"}, []
    for names, image in rounds:
        table.set_replicas(sorted(names))
        for holding in holders.values():
            holding &= names
        booking = table.choose(profile(image, system=ord(image)), NOW)
        assert (booking is None) == (not names)
        if booking:
            assert booking.replica in names
            assert booking.prefill_s == pytest.approx(0 if booking.replica in holders[image] else COLD_S)
            holders[image].add(booking.replica)
            bookings.append(booking)
    for booking in bookings:
        table.release(booking)
    assert not table or table.least_wait_s(NOW) == 0


ADAPTER = AdapterProfile.of(bytes(range(32)), size=100 * 10**6)
WITH_ADAPTER = RequestProfile(10, adapter=ADAPTER)


def test_an_adapter_goes_where_it_is_in_a_slot_then_where_its_file_is_until_the_wait_outweighs_that():
    for backlogs, expected in (((0.1, 0, 0), "slot"), ((0.5, 0.3, 0), "file"), ((0.8, 0.6, 0), "neither")):
        table = fleet(**dict(zip(("slot", "file", "neither"), backlogs, strict=True)))
        report(table, "slot", [ADAPTER.slot_key, ADAPTER.file_key])
        report(table, "file", [ADAPTER.file_key])
        assert table.choose(WITH_ADAPTER, NOW).replica == expected


def test_a_burst_for_a_new_adapter_loads_it_once_and_where_a_slot_is_free():
    table = fleet(full=0.0, free=0.0, further=0.0)
    for name, backlog_s, open_adapters in (("full", 0.0, 4), ("free", 0.2, 3), ("further", 0.25, 0)):
        table.set_load(name, ReplicaLoad(NOW, backlog_s, adapter_slots=4, open_adapters=open_adapters))
    assert {table.choose(WITH_ADAPTER, NOW).replica for _ in range(20)} == {"free"}
    assert table.choose(RequestProfile(10), NOW).replica == "full"
