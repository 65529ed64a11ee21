"""For a model with recurrent state, the router expects of a replica exactly the prefix hit that its engine gives."""

import pytest

from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from testbed.standins.qwen3_5 import cached_hybrid
from tests.serve.fleet.test_table import NOW, fleet, report
from vl_serve.fleet.replica.cost import ReplicaLoad, RequestProfile

SYSTEM = {"role": "system", "content": "You describe harbours, boats and the weather, briefly. " * 2}
IMAGE, QUESTION = picture(1, 448, 320), "What is this? Say all that you see, in order. " * 4
FIRST = [SYSTEM, user(IMAGE, QUESTION)]
LATER = {
    "the same": FIRST,
    "another question": [SYSTEM, user(IMAGE, "Which colour is it?")],
    "a question that begins alike": [SYSTEM, user(IMAGE, QUESTION[:120] + "Which colour is it?")],
    "another image": [SYSTEM, user(picture(2, 64, 64), QUESTION)],
    "the next turn": [*FIRST, {"role": "assistant", "content": "A boat."}, user("Whose?")],
}


def profile_of(harness, messages):
    return RequestProfile.of(harness.builder.request("test", harness.prompt(messages), greedy(1)))


def expected_hit(table, profile):
    return round(
        profile.tokens - table.choose(profile._replace(media=()), NOW).prefill_s / ReplicaLoad().prefill_token_s
    )


@pytest.mark.parametrize("name", LATER)
def test_the_router_counts_the_tokens_before_a_checkpoint_and_no_page_beyond_it(name):
    harness, reported, just_sent = Harness(cached_hybrid()), fleet(a=0.0), fleet(a=0.0)
    harness.answer(FIRST, greedy(1))
    report(reported, "a", harness.core.stats().cached_prefixes)
    just_sent.choose(profile_of(harness, FIRST), NOW)
    later, hit = profile_of(harness, LATER[name]), harness.answer(LATER[name], greedy(1)).report.cached_tokens
    assert expected_hit(reported, later) == expected_hit(just_sent, later) == hit > 0


def test_pages_whose_checkpoints_were_evicted_are_not_advertised():
    harness = Harness(cached_hybrid())
    harness.answer(FIRST, greedy(1))
    for checkpoint in list(harness.cache.states.checkpoints.values()):
        harness.cache.states.discard(checkpoint)
    assert harness.pool.advertised and not harness.core.stats().cached_prefixes
