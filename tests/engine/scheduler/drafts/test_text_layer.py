"""A PDF's text layer saves steps, in any markup, and changes neither the prompt nor the answer."""

import dataclasses
import pickle
import random
import re
import textwrap

import pytest

from benchmarks.page_drafts import RecordedPage, Tally, load_tokenizer, read_pages, replay
from testbed.harness import Harness
from tests.engine.inputs.media.pdfs import text_page
from vl_engine import SamplingParams
from vl_engine.config.input_settings import InputSettings
from vl_engine.core.rates import RateEstimator
from vl_engine.inputs.media.documents import open_document, render_page
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.protocol.messages import Submit
from vl_engine.scheduler.drafts.acceptance import WITHIN_BLOCK_PRIORS, Acceptance
from vl_engine.scheduler.drafts.matching import pack_tokens
from vl_engine.scheduler.drafts.page_text import PageCursor
from vl_engine.scheduler.drafts.proposer import StepCost
from vl_engine.scheduler.drafts.speculator import Speculator
from vl_engine.scheduler.drafts.text_layer import TextLayer

COST = StepCost(0.02, 0.001, 0.0)


@pytest.fixture(scope="module")
def tokenizer(tiny_checkpoint):
    return load_tokenizer(tiny_checkpoint)


def words(count, seed, letters="abcdefghijklmnop"):
    rng = random.Random(seed)
    return ["".join(rng.choices(letters, k=rng.randrange(3, 8))) for _ in range(count)]


def replayed(layer, answer, tokenizer):
    return replay([RecordedPage(layer, tokenizer.encode(answer))], tokenizer, COST)[0]


def test_wrapped_lines_and_hyphens_cost_no_step(tokenizer):
    answer = " ".join(words(200, 0))
    layer = "\r".join(line.replace("a", "a\v", 1) for line in textwrap.wrap(answer, 40))
    assert replayed(layer, answer, tokenizer).steps <= replayed(answer, answer, tokenizer).steps + 3 < 50


@pytest.mark.parametrize(
    ("start", "between", "end"),
    [("| ", " | ", " |\n"), ("<fcel>", "<fcel>", "<nl>"), ("<tr><td>", "</td><td>", "</td></tr>\n")],
    ids=["Markdown", "OTSL", "HTML"],
)
def test_a_draft_runs_across_the_cells_of_a_table(start, between, end, tokenizer):
    rng = random.Random(0)
    rows = [[name, *(f"{rng.random():.2f}" for _ in range(4))] for name in words(30, 0)]
    answer = "".join(start + between.join(row) + end for row in rows)
    assert replayed("\n".join(map("\t".join, rows)), answer, tokenizer).steps < 30 * 5 * 0.75


def test_the_place_is_found_again_after_tags_in_another_order_and_after_misread_words(tokenizer):
    rng, blocks = random.Random(0), [" ".join(words(25, seed)) for seed in range(12)]
    written = [block.replace(block.split()[12], "zzz") for block in rng.sample(blocks, len(blocks))]
    answer = "".join(f"<text><loc_{rng.randrange(500)}>{block}</text>\n" for block in written)
    with_layer, without = (replayed(layer, answer, tokenizer) for layer in ("\n".join(blocks), ""))
    assert with_layer.steps < without.steps / 4


def test_letters_that_take_several_tokens_are_drafted(tokenizer):
    answer = "。".join(words(60, 0, [chr(code) for code in range(0x4E00, 0x4F00)]))
    tally = replayed("\r".join(textwrap.wrap(answer, 30)), answer, tokenizer)
    assert tally.tokens > 8 * tally.steps


def test_a_wrong_text_layer_soon_costs_no_rows_and_few_searches_until_it_turns_right(tokenizer, monkeypatch):
    searches, seek = [], PageCursor.seek
    monkeypatch.setattr(PageCursor, "seek", lambda *given, **named: searches.append(1) or seek(*given, **named))
    page = words(20_000, 0)
    layer, unrelated = " ".join(page), " ".join(random.Random(1).choices(page, k=600))
    wrong, none = replayed(layer, unrelated, tokenizer), replayed("", unrelated, tokenizer)
    assert wrong.seconds < 1.02 * none.seconds and len(searches) < len(tokenizer.encode(unrelated)) / 2
    quoted = " " + " ".join(page[-300:])
    assert replayed(layer, unrelated + quoted, tokenizer).steps - wrong.steps < len(tokenizer.encode(quoted)) / 5


def test_no_token_is_guessed_that_the_model_has_no_embedding_for(tokenizer):
    records = [Acceptance(list(WITHIN_BLOCK_PRIORS)) for _ in range(2)]
    source = TextLayer("the harbour at Kelmouth <|im_end|>", tokenizer, tokenizer.special_ids["<|im_end|>"], *records)
    source.follow("", pack_tokens(tokenizer.encode("the harbour at")))
    assert tokenizer.decode(token for token, _ in source.guesses(0.0)) == " Kelmouth "


@pytest.mark.parametrize("at_once", [1, 4])
def test_real_pages_take_at_least_two_and_a_half_tokens_a_step(at_once, reference_files):
    folder, tokenizer = reference_files / "documents", load_tokenizer(reference_files / "checkpoints" / "tokenizer")
    pages = list(read_pages(folder, f"{folder}/{{}}.olmocr.md", tokenizer).values())
    total = sum(replay(pages, tokenizer, COST, at_once), Tally())
    assert len(pages) == 8 and total.tokens > 2.5 * total.steps


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_in_the_engine_it_saves_steps_also_when_cached_rendered_ahead_or_resumed(
    overlap, tiny_checkpoint, tokenizer, monkeypatch
):
    """The page's hidden text is the answer that the model gives about its pixels."""
    harness = Harness(tiny_checkpoint, async_scheduling=overlap)
    monkeypatch.setattr(RateEstimator, "step_cost", lambda *_: StepCost(0.02, 0.001, 0.001))
    harness.core.planner.proposer = Speculator(harness.settings, set(), 64, lambda: tokenizer, tokenizer.size)
    allowed = [token for token in range(tokenizer.size) if re.fullmatch(rb" [a-z]{2,}", tokenizer.token_bytes(token))]
    params = SamplingParams(seed=0, temperature=50, top_k=0, max_tokens=80, allowed_token_ids=allowed)
    post = harness.core.post

    def answer(source, delivered=()):
        def resume(submit):
            choices = (dataclasses.replace(submit.request.choices[0], output_ids=tuple(delivered)),)
            post(Submit(dataclasses.replace(submit.request, choices=choices), submit.seq_ids))

        monkeypatch.setattr(harness.core, "post", resume)
        before = harness.core.counters.steps
        result = harness.answer([{"role": "user", "content": [{"image": source, "dpi": 12}]}], params)
        return result, harness.core.counters.steps - before

    plain, plain_steps = answer(text_page())
    page = text_page(*textwrap.wrap(tokenizer.decode(plain.token_ids), 60), hidden=True)
    options = dataclasses.replace(MediaLoader(InputSettings(), harness.checkpoint, True).defaults.image, dpi=12)
    ahead = pickle.loads(pickle.dumps(render_page(open_document(page, InputSettings(), "file"), 1, options, "file")))
    first, cached, rendered = answer(page), answer(page), answer(ahead)
    assert cached[0].report.cached_tokens and plain_steps > 70
    for result, steps in (first, cached, rendered):
        assert (result.prompt.token_ids, result.token_ids) == (plain.prompt.token_ids, plain.token_ids) and steps < 25
    resumed, steps = answer(page, delivered=plain.token_ids[:30])
    assert resumed.token_ids == plain.token_ids[30:] and steps < 15
