"""An adapter is refused where it would not answer as it was trained to."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from testbed.standins.adapters import adapted
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError
from vl_engine.lora.store import AdapterStore

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}}
TEMPLATE = "{% for turn in messages %}{{ turn.content }}{% endfor %}"


@pytest.fixture
def folder(base_oracle, tmp_path):
    """As trainers leave it: with a copy of the base's processor."""
    adapted(base_oracle, tmp_path / "mine", target_modules=["q_proj"])
    base_oracle.processor.save_pretrained(tmp_path / "mine")
    return tmp_path / "mine"


@pytest.fixture
def add(base_oracle, folder):
    def add(model=base_oracle.model.name_or_path, **options):
        settings = EngineSettings(model=str(model), enable_lora=True, **options)
        with closing(AdapterStore(Checkpoint.from_settings(settings), settings)) as store:
            return store.add("mine", str(folder))

    return add


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_a_copy_of_the_bases_processor_is_accepted_whatever_the_server_is_set_to(add):
    assert add().rank == add(chat_template=TEMPLATE, mm_processor_kwargs={"max_pixels": 5000}).rank == 8


def test_an_awq_base_takes_only_an_adapter_that_was_trained_on_one(add, folder):
    edit(folder / "adapter_config.json", lambda c: c.update(base_model_name_or_path="Qwen/Qwen2.5-VL-7B-Instruct"))
    with pytest.raises(RequestError, match="rescaled by AWQ"):
        add(hf_overrides=AWQ)
    edit(folder / "adapter_config.json", lambda c: c.update(base_model_name_or_path="Qwen/Qwen2.5-VL-7B-Instruct-AWQ"))
    assert add(hf_overrides=AWQ).rank == 8


def test_llm_compressors_recipe_tells_a_rescaled_base(add, base_oracle, tmp_path):
    original = Path(base_oracle.model.name_or_path)
    base = shutil.copytree(original, tmp_path / "w8a8" / original.name)  # the same name does not make it the same base
    (base / "recipe.yaml").write_text("default_stage:\n  default_modifiers:\n    GPTQModifier: {}\n")
    assert add(base).rank == 8
    (base / "recipe.yaml").write_text("default_stage:\n  default_modifiers:\n    SmoothQuantModifier: {}\n")
    with pytest.raises(RequestError, match="rescaled by SMOOTHQUANT"):
        add(base)


def test_a_template_of_its_own_must_be_the_servers(add, folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with pytest.raises(RequestError, match="chat template of its own"):
        add()
    assert add(chat_template=str(folder / "chat_template.jinja")).rank == 8


def test_pixel_limits_of_its_own_must_be_the_servers(add, folder):
    edit(folder / "processor_config.json", lambda c: c["image_processor"].update(max_pixels=50176))
    with pytest.raises(RequestError, match=r'mm_processor_kwargs to \{"max_pixels": 50176\}'):
        add()
    assert add(mm_processor_kwargs={"size": {"longest_edge": 50176}}).rank == 8


def test_a_token_of_its_own_is_refused(add, base_oracle, folder):
    tokenizer = type(base_oracle.processor.tokenizer).from_pretrained(folder)
    tokenizer.add_tokens(["<total>"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(RequestError, match="adds the token <total>"):
        add()


def test_as_the_model_it_keeps_each_part_of_a_processor_that_it_has(base_oracle, tmp_path):
    adapted(base_oracle, tmp_path, target_modules=["q_proj"])
    base = Checkpoint(base_oracle.model.name_or_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    merged = Checkpoint(str(tmp_path))
    assert (merged.chat_template, merged.pixels, merged.tokenizer_folder) == (TEMPLATE, base.pixels, base.folder)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "preprocessor_config.json").write_text('{"max_pixels": 50176}')
    merged = Checkpoint(str(tmp_path))
    assert (merged.chat_template, merged.pixels.max_pixels) == (base.chat_template, 50176)
