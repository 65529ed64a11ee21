"""An answer ends with its turn, whatever the generation config lists."""

import json
import shutil

import pytest

from testbed.harness import Harness, greedy
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER, Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.demo.drawings import example
from vl_engine.errors import StartupError
from vl_serve.cli import flags, parse

IDS = Tokenizer(Checkpoint("demo")).special_ids


def test_an_answer_stops_at_im_end_though_the_config_lists_only_endoftext(tmp_path):
    folder, question = shutil.copytree(DEMO_FOLDER, tmp_path / "model"), example(1, "colour")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": IDS["<|endoftext|>"]}))
    harness = Harness(folder)
    answer = harness.answer(question.messages(), greedy(40, ignore_eos=False))
    assert Tokenizer(harness.checkpoint).decode(answer.token_ids) == question.answer + "<|im_end|>"
    assert IDS["<|endoftext|>"] in harness.checkpoint.eos_token_ids


@pytest.mark.parametrize("listed", [7, [7, 9]])
def test_the_end_tokens_of_another_generation_config_count(tmp_path, listed):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": listed, "top_k": None}))
    args = parse(["serve", "demo", "--generation-config", str(tmp_path)])
    checkpoint = Checkpoint.from_settings(EngineSettings.from_mapping(flags.given(args, EngineSettings)))
    assert checkpoint.eos_token_ids == {IDS["<|im_end|>"], *([7] if listed == 7 else listed)}


def test_an_end_token_outside_the_vocabulary_is_refused():
    with pytest.raises(StartupError, match="eos_token_id must be below"):
        Checkpoint.from_settings(EngineSettings(model="demo", override_generation_config={"eos_token_id": 10**6}))
