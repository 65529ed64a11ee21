"""Which drafts the speculator writes, and how many. A script stands in for the model."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from vl_engine import SamplingParams
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.core.rates import RateEstimator
from vl_engine.errors import RequestError, StartupError
from vl_engine.protocol.prefix import root_hash
from vl_engine.scheduler.drafts import drafter
from vl_engine.scheduler.drafts.earlier_answers import AnswerIndex
from vl_engine.scheduler.drafts.matching import longest_match, pack_tokens
from vl_engine.scheduler.drafts.policy import draft_lengths
from vl_engine.scheduler.drafts.proposer import StepCost
from vl_engine.scheduler.drafts.speculator import Speculator
from vl_engine.scheduler.sequence import Sequence, Status

EOS = 0
COST = StepCost(step_s=0.02, token_s=0.001, wait_s=0.0)
TEXT = random.Random(0).sample(range(50_000, 60_000), 200)  # some of these ids are surrogates as characters
PROMPT = [1, 2, 3]


def speculator(enable_prefix_caching=True, **config):
    settings = EngineSettings(model="demo", speculative_config=config, enable_prefix_caching=enable_prefix_caching)
    return Speculator(settings, {EOS}, max_logits=512, tokenizer=pytest.fail, vocab_size=0)


def sequence(prompt=PROMPT, salt=b"", **fields):
    place = {"spans": (), "positions": np.zeros(0), "position_offset": 0, "page_hashes": [], "end_ids": frozenset()}
    lengths = {"prompt_len": len(prompt), "max_len": len(prompt) + 1000}
    return Sequence(
        0,
        SamplingParams(),
        0,
        list(prompt),
        root_hash=root_hash(salt),
        status=Status.DECODING,
        **place,
        **lengths,
        **fields,
    )


def write(proposer, own, answer, cost=COST):
    """Returns the draft of each step."""
    drafts, done = [], 1
    own.tokens += answer[:1]
    while done < len(answer):
        drafts.append(draft := proposer.propose([own], cost).get(own, []))
        right = len(list(itertools.takewhile(bool, map(int.__eq__, draft, answer[done:]))))
        own.tokens += answer[done : done + right + 1]
        done += right + 1
    proposer.end(own, trusted=True)
    return drafts


def test_the_match_is_the_latest_of_the_longest():
    rng = random.Random(0)
    for _ in range(300):
        text, tokens = (pack_tokens(rng.choices(range(3), k=rng.randrange(1, 30))) for _ in range(2))
        shortest = rng.randrange(1, 4)
        found = [(n, at) for n in range(shortest, 7) for at in range(n, len(text)) if text[at - n : at] == tokens[-n:]]
        match = longest_match(text, tokens, shortest, 6)
        assert (match and (match.length, match.position)) == max(found, default=None)


@pytest.mark.parametrize("method", ["suffix", "ngram"])
def test_a_copy_of_the_prompt_or_of_the_answer_itself_takes_few_steps(method):
    assert len(write(speculator(method=method), sequence(TEXT + PROMPT), TEXT)) < 20
    assert len(write(speculator(method=method), sequence(), TEXT[:3] * 70)) < 25


def test_a_prediction_is_found_again_after_each_difference_and_after_reasoning():
    answer = [*range(100, 130), *TEXT[:50], 7, *TEXT[51:100], 8, 9, *TEXT[100:130], *TEXT[150:]]
    assert len(write(speculator(), sequence(prediction=tuple(TEXT)), answer)) < 30 + 28


def test_a_wrong_prediction_soon_stops_costing_drafts_until_it_turns_right():
    shuffled = random.Random(1).sample(TEXT[:100], 100)
    drafts = write(speculator(), sequence(prediction=tuple(TEXT)), shuffled + TEXT[100:])
    assert not any(drafts[10:90]) and len(drafts) < 100 + 15


def test_among_like_rows_a_prediction_goes_on_from_where_it_was():
    rows = [[5, 6, 100 + row, 7, 8] for row in range(9)]
    own, proposer = sequence(prediction=tuple(itertools.chain(*rows))), speculator()
    for token in [*itertools.chain(*rows[:4]), 99, 5]:
        own.tokens.append(token)
        draft = proposer.propose([own], COST).get(own)
    assert draft[:2] == [6, 104]


@pytest.mark.parametrize(
    ("settings", "salt", "shared"),
    [
        ({}, b"ours", False),
        ({"method": "suffix"}, b"ours", True),
        ({"method": "suffix"}, b"theirs", False),
        ({"method": "ngram"}, b"ours", False),
        ({"method": "suffix", "suffix_decoding_max_cached_requests": 0}, b"ours", False),
        ({"method": "suffix", "enable_prefix_caching": False}, b"ours", False),
    ],
)
def test_an_earlier_answer_is_drafted_from_only_if_asked_for_and_under_its_own_salt(settings, salt, shared):
    proposer = speculator(**settings)
    write(proposer, sequence(salt=b"ours"), TEXT)
    drafts = write(proposer, sequence(salt=salt), TEXT)
    assert len(drafts) < 20 if shared else not any(drafts)


def test_scopes_whose_hashes_collide_still_share_nothing():
    answers, text = AnswerIndex(10), pack_tokens(TEXT)
    answers.add(b"12345678 ours", text)
    assert answers.find(b"12345678 ours", text[:20], 1, 24) == (text, 20, 20)
    assert answers.find(b"12345678 theirs", text[:20], 1, 24) is None


@pytest.mark.parametrize("bounds", [(3, 1000), (1000, 70)], ids=["answers", "tokens"])
def test_the_oldest_answers_are_forgotten(bounds):
    answers, texts = AnswerIndex(*bounds), [pack_tokens(TEXT[start : start + 20]) for start in range(0, 200, 20)]
    for text in texts:
        answers.add(b"", text)
    assert [bool(answers.find(b"", text[:9], 1, 24)) for text in texts] == [False] * 7 + [True] * 3
    answers.add(b"", pack_tokens(TEXT * 10))
    assert answers.tokens <= bounds[1]


def test_drafts_stop_where_they_are_wrong_and_return_where_they_are_right():
    noise = random.Random(1).choices(range(100, 140), k=600)
    drafts = write(speculator(), sequence(TEXT + PROMPT), noise + TEXT)
    assert sum(map(len, drafts[300:550])) < 25
    assert max(map(len, drafts[-10:])) > 15


def test_drafts_shorten_as_the_load_and_the_cost_of_a_token_grow_down_to_none():
    def length(streams, cost=COST):
        running = [sequence(TEXT + PROMPT) for _ in range(streams)]
        for each in running:
            each.tokens += TEXT[:30]
        return len(speculator().propose(running, cost).get(running[0], []))

    lengths = [length(streams) for streams in (1, 8, 64, 256)]
    assert lengths[0] > lengths[1] > lengths[2] > lengths[3] == 0
    assert length(1, COST._replace(token_s=0.01)) < lengths[0]
    assert length(1, COST._replace(wait_s=1.0)) == 0


def test_the_lengths_are_the_best_of_all():
    def rate(lengths):
        tokens = sum(1 + sum(own[:length]) for own, length in zip(chances, lengths, strict=True))
        return tokens / (cost.step_s + (3 + sum(lengths)) * cost.token_s + any(lengths) * cost.wait_s)

    rng = random.Random(0)
    for _ in range(100):
        chances = [sorted((rng.random() for _ in range(3)), reverse=True) for _ in range(3)]
        cost, most = StepCost(1, rng.choice([0.02, 0.3, 2]), rng.choice([0, 0.4])), rng.randrange(10)
        best = max(rate(each) for each in itertools.product(range(4), repeat=3) if sum(each) <= most)
        chosen = draft_lengths(chances, cost, most)
        assert sum(chosen) <= most and rate(chosen) >= best / (1.000001 if any(chosen) else 1.02)


def test_the_device_waits_only_for_drafts_that_are_worth_it():
    copying, free = sequence(TEXT + PROMPT), sequence(TEXT + PROMPT)
    copying.tokens += TEXT[:30]
    free.tokens += TEXT[:1]
    cost = COST._replace(wait_s=0.002)
    assert speculator().worth_waiting([copying], cost) and not speculator().worth_waiting([free], cost)


def test_beside_quick_steps_a_search_that_found_nothing_is_not_repeated_at_once():
    proposer, running, cost = speculator(), [sequence(TEXT + PROMPT) for _ in range(64)], StepCost(0.005, 5e-5, 0)
    assert not proposer.propose(running, cost)
    for each in running:
        each.tokens += TEXT[:30]
    assert 5 < [bool(proposer.propose(running, cost)) for _ in range(20)].index(True) < 19


def test_a_long_pause_of_the_host_does_not_end_drafts_for_good(tiny_checkpoint):
    rates = RateEstimator(Checkpoint.from_settings(EngineSettings(model=str(tiny_checkpoint))).config, True, 1, True)
    first_s = rates.step_cost(1).wait_s
    rates.observe_wait(10.0, 1)
    assert first_s < rates.step_cost(1).wait_s < 1.5 * first_s
    for _ in range(100):
        rates.observe_wait(0.05, 256)
    assert rates.step_cost(256).wait_s == pytest.approx(0.05, rel=0.01) and rates.step_cost(1).wait_s < 0.002
    for _ in range(2000):
        rates.observe_wait(None, 1)
    assert rates.step_cost(1).wait_s < 1.1 * first_s


def test_nothing_is_drafted_past_an_end_token_that_was_ignored():
    assert not any(write(speculator(), sequence(), [4, EOS, *TEXT[:3] * 30]))


def test_a_grammar_that_is_slow_to_walk_or_fails_ahead_only_loses_its_drafts(monkeypatch):
    clock = [0.0]

    def fork():
        clock[0] += 0.05
        raise RequestError("Too many alternatives are open.")

    monkeypatch.setattr(drafter, "time", SimpleNamespace(thread_time=lambda: clock[0]))
    assert not any(write(speculator(), sequence(TEXT + PROMPT, matcher=SimpleNamespace(fork=fork)), TEXT))
    assert 0 < clock[0] < 0.3


def test_many_slow_grammars_together_hold_a_step_up_for_a_bounded_time(monkeypatch):
    clock = [0.0]

    def fork():
        clock[0] += 0.02
        raise RequestError("Too many alternatives are open.")

    monkeypatch.setattr("vl_engine.scheduler.drafts.speculator.time", SimpleNamespace(thread_time=lambda: clock[0]))
    speculator().propose([sequence(matcher=SimpleNamespace(fork=fork)) for _ in range(128)], COST)
    assert 0 < clock[0] < 0.1


def test_the_keys_of_speculative_config_bound_the_drafts():
    def drafts(**config):
        return list(map(len, write(speculator(**config), sequence(TEXT + PROMPT), TEXT)))

    assert max(drafts(num_speculative_tokens=3)) == 3
    assert drafts(prompt_lookup_min=5, prompt_lookup_max=5)[:4] == [0] * 4 != drafts()[:4]
    assert drafts(suffix_decoding_max_spec_factor=0.5)[:4] == [0, 1, 2, 3]
    assert not any(drafts(suffix_decoding_min_token_prob=1))
    running = [sequence(TEXT + PROMPT), sequence(TEXT + PROMPT)]
    running[0].tokens += TEXT[:30]
    assert [bool(speculator(disable_by_batch_size=most).propose(running, COST)) for most in (1, 2)] == [False, True]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"method": "eagle"}, "no draft model"),
        ({"model": "Qwen/Qwen2.5-0.5B"}, "no draft model"),
        ({"num_speculative_tokens": 65}, "at most 64"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "at most prompt_lookup_max"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(config, words):
    with pytest.raises(StartupError, match=words):
        speculator(**config)
