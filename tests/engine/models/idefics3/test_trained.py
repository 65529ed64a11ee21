"""The published checkpoints give transformers' answers about a real photo and a real page."""

import pytest
from PIL import Image

from benchmarks.page_quality import drawn_page
from testbed.drafts import ScriptedDrafts
from testbed.harness import Harness, assert_matches, greedy, user
from testbed.standins import GRANITE_DOCLING, SMOLVLM, Oracle, downloaded
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.frontend.regions import find_regions
from vl_serve.demo import PHOTO

STEPS = 24
FEW_TILES = {"size": {"longest_edge": 600}}  # a strip then has three, and a square five


@pytest.fixture(params=[SMOLVLM, GRANITE_DOCLING])
def folder(request):
    try:
        return downloaded(request.param)
    except OSError as error:
        pytest.skip(f"{request.param} is not available: {error}")


@pytest.mark.slow
def test_answers_equal_those_of_transformers_alone_cached_batched_in_chunks_and_with_drafts(folder, reference_files):
    page = drawn_page(reference_files / "documents" / "mathfuncs.pdf").crop((0, 0, 2048, 800))
    conversations = [
        [user(Image.open(PHOTO).convert("RGB"), "What is in this photo?")],
        [user(page, "Convert this page to docling.")],
    ]
    oracle = Oracle(folder, backend="pil")
    expected = [oracle.answer(messages, STEPS, ignore_eos=True, **FEW_TILES) for messages in conversations]
    del oracle

    harness = Harness(folder, mm_processor_kwargs=FEW_TILES)
    answers = [harness.answer(messages, greedy(STEPS)) for messages in conversations * 2]
    assert [bool(answer.report.cached_media[0]) for answer in answers] == [False, False, True, True]

    def guess(sequence):
        right = next(each for each in expected if len(each.prompt_ids) == sequence.prompt_len)
        return [*right.token_ids[len(sequence.tokens) - sequence.prompt_len :][:3], 7]

    settings = {"max_num_batched_tokens": 100, "max_num_batched_patches": 700, "mm_processor_kwargs": FEW_TILES}
    harness = Harness(folder, proposer=ScriptedDrafts(guess), **settings)
    answers += harness.answer_all(conversations, greedy(STEPS))
    assert harness.core.counters.accepted_draft_tokens
    for answer, each in zip(answers, expected * 3, strict=True):
        assert_matches(answer, each)

    if "docling" in str(folder):
        text = Tokenizer(harness.checkpoint).decode(answers[1].token_ids, None)
        assert text.startswith("<doctag><") and find_regions(text, answers[1].prompt, harness.checkpoint.family)
