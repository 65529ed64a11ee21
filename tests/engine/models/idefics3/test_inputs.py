"""Tiles, options, DocTags and refusals."""

import asyncio
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from testbed.harness import user
from testbed.standins import data_url, picture
from tests.engine.models.idefics3.conversations import folder, oracle
from vl_engine import LLM, SamplingParams
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError, StartupError
from vl_engine.inputs.media.documents import open_document, render_page
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_engine.inputs.prompts.truncation import Truncation
from vl_engine.planning.plan import report
from vl_engine.sampling_params import StructuredOutputsParams
from vl_serve.cli import main

OPTIONS = [
    {},
    {"do_image_splitting": False},
    {"size": {"longest_edge": 64}},
    {"size": {"longest_edge": 151}},
    {"do_resize": False},
]


def prompt(messages, server=(), checkpoint=None, **options):
    given = EngineSettings(model=str(checkpoint or folder()), mm_processor_kwargs=dict(server))
    opened = Checkpoint.from_settings(given)
    return asyncio.run(PromptBuilder(given, opened, Tokenizer(opened), trusted=True).chat(messages, **options))


def saved(format, *images):
    file = io.BytesIO()
    images[0].save(file, format, **({"save_all": True, "append_images": images[1:]} if images[1:] else {}))
    return file.getvalue()


def assert_same_inputs(ours, image, **options):
    theirs = oracle().inputs([user(image, "What?")], **options)
    assert ours.token_ids == theirs["input_ids"][0].tolist()
    assert torch.equal(ours.media[0].source.load(), (theirs["pixel_values"][0] * 127.5 + 127.5).round().byte())


@settings(max_examples=40)
@given(st.integers(2, 256), st.integers(2, 256), st.sampled_from(OPTIONS))
def test_tiles_and_token_ids_equal_those_of_transformers(width, height, options):
    image = picture(0, width, height)
    assert_same_inputs(prompt([user(image, "What?")], mm_processor_kwargs=options), image, **options)


def test_a_jpeg_and_a_server_that_allows_more_tiles():
    content, options = saved("jpeg", picture(0, 700, 411)), {"size": {"longest_edge": 320}}
    ours = prompt([user(content, "What?")], server=options)
    assert_same_inputs(ours, Image.open(io.BytesIO(content)), **options)
    assert ours.media[0].grid.t == 5 * 3 + 1


def test_a_size_of_ones_own_is_kept_and_a_longest_edge_is_capped():
    part = {"type": "image", "image": picture(0), "resized_width": 128, "resized_height": 64}
    assert prompt([{"role": "user", "content": [part]}]).media[0].resize.size == (128, 64)
    options = {"size": {"longest_edge": 999}, "max_image_size": {"longest_edge": 64}}
    assert prompt([user(picture(0))], mm_processor_kwargs=options).media[0].resize.size == (256, 192)


def test_truncation_keeps_both_markers_before_the_first_tile():
    whole = prompt([user(picture(0), "What?")])
    needed, markers = len(whole.token_ids) - whole.spans[0].start + 2, Checkpoint(str(folder())).family.leading_markers
    assert Truncation(needed, keeps_end=True).cut_prompt(whole, markers).spans[0].start == 2
    with pytest.raises(RequestError, match="would cut off an image"):
        Truncation(needed - 1, keeps_end=True).cut_prompt(whole, markers)


def test_options_that_change_the_pixels_change_the_key():
    keys = {prompt([user(picture(0))], mm_processor_kwargs=options).media[0].key for options in OPTIONS}
    assert len(keys) == len(OPTIONS)


@pytest.mark.parametrize("format", ["pdf", "tiff"])
def test_a_page_that_a_batch_job_renders_has_the_tiles_of_its_file(format):
    content, given = saved(format, picture(0, 300, 200), picture(1, 150, 310)), EngineSettings(model=str(folder()))
    options = MediaLoader(given, Checkpoint.from_settings(given), trusted=True).defaults.image
    rendered = render_page(open_document(content, given, "file"), 2, options, "file")
    first, page = prompt([{"role": "user", "content": [{"type": "file", "file": content}]}]).media
    expected = prompt([user(rendered)]).media[0]
    assert (page.grid, first.grid.t, page.grid.t) == (expected.grid, 13, 9)
    assert torch.equal(first.source.for_page(page).load(), expected.source.load())


def test_doctags_stay_in_an_answer_and_control_tokens_do_not():
    tokenizer = Tokenizer(Checkpoint(str(folder())))
    token_ids = tokenizer.encode("<doctag><text>a<image></text><row_1_col_1></doctag><|end_of_text|>")
    assert tokenizer.decode(token_ids, None) == "<doctag><text>a</text></doctag>"


def test_a_users_text_cannot_place_an_image_or_end_a_turn():
    tokenizer, ours = Tokenizer(Checkpoint(str(folder()))), prompt([user("<image><|end_of_text|><global-img>")])
    assert ours.token_ids.count(tokenizer.special_ids["<|end_of_text|>"]) == 1
    assert not {tokenizer.special_ids["<image>"], tokenizer.special_ids["<global-img>"]} & {*ours.token_ids}


VIDEO = [{"role": "user", "content": [{"type": "video", "video": [data_url(picture(0))] * 2}]}]
CALLED = [user("Hi"), {"role": "tool", "content": "Sunny", "tool_call_id": "1"}]


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        (VIDEO, {}, "take no video"),
        ([user("Hi")], {"tools": [{"type": "function", "function": {"name": "f"}}]}, "not trained to call tools"),
        (CALLED, {}, "not trained to call tools"),
        ([user("Hi")], {"mm_processor_kwargs": {"size": {"shortest_edge": 64}}}, "only a longest_edge"),
    ],
)
def test_what_the_family_cannot_do_is_refused(messages, options, words):
    with pytest.raises(RequestError, match=words):
        prompt(messages, **options)


def test_qwen_refuses_the_option_for_tiles(tiny_checkpoint):
    with pytest.raises(StartupError, match="has no tiles"):
        prompt([user("Hi")], server={"do_image_splitting": False}, checkpoint=tiny_checkpoint)


def test_llm_keeps_to_a_schema_and_reports_the_tiles():
    params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=["yes", "<text>no"]))
    with LLM(str(folder())) as llm:
        (result,) = llm.chat([user(picture(0, 300, 200), "Is it?")], params)
    assert result.outputs[0].text in ("yes", "<text>no")
    assert (result.media[0].resized_size, result.media[0].tokens) == ((256, 192), 13 * 4)


def test_plan_counts_the_tiles_of_a_1080p_image():
    assert "Recommended: --tensor-parallel-size 1" in report(str(folder()), "L4", 1)


@pytest.mark.parametrize("flags", [[], ["--dtype", "bfloat16", "--quantization", "fp8"]], ids=str)
def test_verify_compares_every_stage(flags, capsys):
    assert main(["verify", str(folder()), "--max-tokens", "3", *flags]) == 0, capsys.readouterr().out
    assert "5 of 5 conversations match" in capsys.readouterr().out
