import dataclasses
import functools
import json
import re
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from testbed.standins import Oracle, data_url, picture, tiny
from testbed.standins.adapters import adapted
from testbed.standins.quantized import quantized
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.demo.drawings import example, write_pdf
from vl_engine.inputs.media import image
from vl_engine.inputs.prompts.template import ChatTemplate
from vl_engine.models.qwen import vision
from vl_engine.models.qwen2_vl.family import Qwen2VL
from vl_engine.models.qwen3_vl.vision import Qwen3VisionEncoder
from vl_serve import cli
from vl_serve.verify import ours

STAGES = ["token ids", "pixels", "positions", "image embeddings", "logits"]


def findings(printed):
    return [tuple(found) for found in re.findall(r"^  (\w+(?: \w+)?) +(same|near-tie|DIFFERS) ", printed, re.MULTILINE)]


@pytest.fixture
def verify(capsys):
    def run(*arguments, status=0):
        returned = cli.main(["verify", *map(str, arguments), "--max-tokens", "8", "--device", "cpu"])
        printed = capsys.readouterr()
        assert returned == status, printed.out + printed.err
        return printed.out + printed.err

    return run


@pytest.fixture(scope="module")
def one_image(tiny_checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("verify") / "my picture.png"
    picture(0, 150, 100).save(path)
    return tiny_checkpoint, "--prompt", "What is this?", "--image", path


@pytest.fixture(scope="module")
def remembered():
    return []


@pytest.fixture
def one_engine(monkeypatch, remembered, one_image, verify):
    """The engine answers `one_image` once for all the tests that plant a fault elsewhere."""
    real = ours.answer

    async def answer(*arguments):
        remembered[:] = remembered or [await real(*arguments)]
        return remembered[0]

    monkeypatch.setattr(ours, "answer", answer)
    if not remembered:
        assert findings(verify(*one_image)) == [(stage, "same") for stage in STAGES]


def test_the_built_in_conversations_match_without_ray(tiny_checkpoint):
    command = [sys.executable, "-X", "importtime", "-m", "vl_serve", "verify", tiny_checkpoint, "--max-tokens", "8"]
    done = subprocess.run([*command, "--device", "cpu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "6 of 6 conversations match" in done.stdout
    assert [verdict for _, verdict in findings(done.stdout)] == ["same"] * (3 + 5 * 5)
    assert not re.search(r"\| +ray$", done.stderr, re.MULTILINE)


def test_bfloat16_is_judged_by_transformers_own_rounding(verify, tiny_qwen2_checkpoint, tmp_path):
    frames = [data_url(picture(seed)) for seed in range(4)]
    parts = [{"type": "video", "video": frames}, {"type": "image", "image": data_url(picture(9, 400, 300))}, "Compare."]
    line = {"messages": [{"role": "user", "content": parts}], "mm_processor_kwargs": {"max_pixels": 20000}}
    (tmp_path / "own.jsonl").write_text(json.dumps(line))
    printed = verify(tiny_qwen2_checkpoint, "--dtype", "bfloat16", "--conversations", tmp_path / "own.jsonl")
    assert "112x84, 140x112" in printed
    allowances = [float(value) for value in re.findall(r"allowed (\S+)\)", printed)]
    assert len(allowances) == 2 and all(1e-3 < allowed < 0.5 for allowed in allowances)


def altered(owner, name, change):
    def plant(monkeypatch):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, **options: change(real(*arguments, **options)))

    return plant


def one_level_brighter(pixels):
    pixels[0, 0, 5, 5] += 1
    return pixels


def wrong_mean(monkeypatch):
    read = Checkpoint.pixels.func
    monkeypatch.setattr(Checkpoint, "pixels", property(lambda self: dataclasses.replace(read(self), mean=(127.5,) * 3)))


def wrong_cap(monkeypatch):
    read = Checkpoint.pixels.func
    monkeypatch.setattr(Checkpoint, "pixels", property(lambda self: dataclasses.replace(read(self), max_pixels=6000)))


def no_windows(monkeypatch):
    monkeypatch.setattr(vision.VisionBlock, "_windowed", property(lambda _: False, lambda *_: None), raising=False)


@pytest.mark.parametrize(
    ("plant", "stage", "detail"),
    [
        (altered(ChatTemplate, "render", lambda text: text.rstrip()), "token ids", "[] here and ['\\n'] in"),
        (wrong_cap, "token ids", "resized to 84x56 here and to 140x112"),
        (altered(image, "encoder_frames", one_level_brighter), "pixels", "1 pixels, by up to 1 levels"),
        (wrong_mean, "pixels", "15680 pixels"),
        (altered(Qwen2VL, "positions", lambda found: (found[0][:, [0, 2, 1]], 0)), "positions", "in transformers"),
        (no_windows, "image embeddings", "picture 1: relative error"),
    ],
)
@pytest.mark.usefixtures("one_engine")
def test_a_planted_fault_is_named_at_its_own_stage(verify, one_image, monkeypatch, plant, stage, detail):
    plant(monkeypatch)
    printed = verify(*one_image, status=1)
    assert findings(printed) == [*((earlier, "same") for earlier in STAGES[: STAGES.index(stage)]), (stage, "DIFFERS")]
    assert detail in printed and f"The first stage that differs: prompt ({stage})." in printed


def test_a_fault_in_the_decoder_is_named_at_the_logits(verify, one_image, monkeypatch, tmp_path):
    real, shifted = ours.answer, functools.partial(dataclasses.replace, model=str(tiny(tmp_path, rope_theta=9e3)))
    monkeypatch.setattr(ours, "answer", lambda settings, *rest: real(shifted(settings), *rest))
    printed = verify(*one_image, status=1)
    assert findings(printed) == [*((stage, "same") for stage in STAGES[:-1]), ("logits", "DIFFERS")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([{"max_pixels": 5000}, {}], "one min_pixels and one max_pixels"),
        ([{"resized_width": 56, "resized_height": 56}], "no resized_width"),
        ([{"image": "missing.png"}], "In conversation 1:"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_the_engine_starts(
    verify, tiny_checkpoint, tmp_path, monkeypatch, options, message
):
    monkeypatch.delattr(ours, "EngineClient")
    parts = [{"type": "image", "image": data_url(picture(0))} | each for each in options]
    (tmp_path / "own.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": parts}]}))
    assert message in verify(tiny_checkpoint, "--conversations", tmp_path / "own.jsonl", status=1)


def test_a_quantised_checkpoint_matches_and_its_8_bit_cache_widens_the_allowance(verify, one_image, tmp_path):
    folder, _ = quantized(tmp_path / "awq", "awq")
    printed = verify(folder, *one_image[1:], "--kv-cache-dtype", "int8")
    assert [verdict != "DIFFERS" for _, verdict in findings(printed)] == [True] * len(STAGES)
    assert 1e-3 < float(re.search(r"logprobs within \S+ \(allowed (\S+)\)", printed)[1]) < 0.2


def test_an_adapter_with_old_names_is_compared_with_peft(verify, one_image, tmp_path):
    adapted(Oracle(one_image[0]), tmp_path, target_modules=["q_proj", "proj"], modules_to_save=["merger"])
    tensors = load_file(file := tmp_path / "adapter_model.safetensors", backend="pread")
    save_file({re.sub(r"language_model\.|model\.(?=visual)", "", name): each for name, each in tensors.items()}, file)
    printed = verify(*one_image, "--lora-modules", f"mine={tmp_path}")
    assert "mine: " in printed and findings(printed) == [(stage, "same") for stage in STAGES]


def test_qwen3_matches_with_an_8_bit_cache_and_a_wrong_deepstack_level_is_named(
    verify, tiny_qwen3_checkpoint, tmp_path, monkeypatch
):
    frames = [data_url(picture(seed)) for seed in range(5)]
    write_pdf(pdf := tmp_path / "two pages.pdf", [example(seed, size=(160, 96)).drawings[0] for seed in range(2)])
    parts = [{"type": "video", "video": frames, "fps": 3}, {"type": "image", "image": str(pdf)}, "Compare."]
    (tmp_path / "own.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": parts}]}))
    flags = "-q", "fp8", "--kv-cache-dtype", "int8"
    arguments = tiny_qwen3_checkpoint, "--conversations", tmp_path / "own.jsonl", *flags
    real, answered = ours.answer, []

    async def answer_once(*given):
        answered[:] = answered or [await real(*given)]
        return answered[0]

    monkeypatch.setattr(ours, "answer", answer_once)
    assert [verdict != "DIFFERS" for _, verdict in findings(verify(*arguments))] == [True] * len(STAGES)
    altered(Qwen3VisionEncoder, "merge", lambda outputs: (*outputs[:3], outputs[2]))(monkeypatch)
    assert findings(verify(*arguments, status=1))[-1] == ("image embeddings", "DIFFERS")
