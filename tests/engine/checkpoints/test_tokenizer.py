import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.inputs.shorthand import builder, chat, opened
from vl_engine import StartupError
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer

FRAGMENTS = [
    "<|im_end|>",
    "<|box_start|>",
    "<tool_call>",
    "<|",
    " ",
    "\r\n",
    "  \n",
    "'RE",
    "e\u0301",
    "12345",
    "图片",
    "👩‍🚀",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=8)).map("".join)


@pytest.fixture(scope="module", params=["tiny", "Qwen2.5-VL-7B-Instruct", "Qwen2-VL-7B-Instruct"])
def pair(request, tmp_path_factory):
    """A checkpoint's folder, and transformers' tokenizer for it. The published ones have no tokenizer.json."""
    from transformers import AutoTokenizer

    if request.param == "tiny":
        folder = request.getfixturevalue("tiny_checkpoint")
    else:
        folder, published = tmp_path_factory.mktemp("published"), request.getfixturevalue("reference_files")
        for name in ("tokenizer", request.param):
            for file in (published / "checkpoints" / name).iterdir():
                shutil.copyfile(file, folder / file.name)
    return folder, AutoTokenizer.from_pretrained(folder)


@given(text=TEXTS)
def test_ids_equal_those_of_transformers(pair, text):
    assert opened(pair[0])[1].encode(text) == pair[1].encode(text)


@given(data=st.data(), skip=st.booleans())
def test_text_equals_that_of_transformers_even_past_the_vocabulary(pair, data, skip):
    checkpoint, tokenizer = opened(pair[0])
    ranges = st.integers(0, 255) | st.integers(0, checkpoint.config.vocab_size - 1)
    ids = data.draw(st.lists(ranges | st.integers(tokenizer.size - 25, tokenizer.size + 2)))
    assert tokenizer.decode(ids, skip) == pair[1].decode(ids, skip_special_tokens=skip)


def test_a_conversation_gets_the_ids_of_transformers(pair):
    messages = [
        {"role": "system", "content": "Answer within <tool_call></tool_call> tags <"},
        {"role": "user", "content": [{"type": "text", "text": "\nWhat is 1 <"}, {"type": "text", "text": "= 2? "}]},
        {"role": "assistant", "content": "<|object_ref_start|>它<|object_ref_end|><|box_start|>(1,2),(3,4)<|box_end|>"},
        {"role": "user", "content": ""},
    ]
    template = opened(pair[0])[0].read_json("chat_template.json").get("chat_template")
    expected = pair[1].apply_chat_template(messages, add_generation_prompt=True, chat_template=template)
    assert chat(messages, builder(pair[0])).token_ids == expected["input_ids"]


def test_the_truncation_that_a_fine_tune_saved_is_dropped(tiny_checkpoint, tmp_path):
    import tokenizers

    folder = shutil.copytree(tiny_checkpoint, tmp_path / "tuned")
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=500)
    saved.save(str(folder / "tokenizer.json"))
    assert Tokenizer(Checkpoint(str(folder))).encode("many words " * 9) == opened()[1].encode("many words " * 9)


def test_a_missing_or_broken_tokenizer_stops_start_up(tiny_checkpoint, tmp_path):
    shutil.copy(tiny_checkpoint / "config.json", tmp_path)
    with pytest.raises(StartupError, match="needs tokenizer"):
        Tokenizer(Checkpoint(str(tmp_path)))
    (tmp_path / "tokenizer.json").write_text(json.dumps({}))
    with pytest.raises(StartupError, match="cannot be read"):
        Tokenizer(Checkpoint(str(tmp_path)))
