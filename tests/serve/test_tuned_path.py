"""`vl-serve serve demo` on a GPU's code path, as far as a CPU can run it, with a wrong kernel planted."""

import httpx
import pytest
from openai import OpenAI

from benchmarks.service import launched
from testbed import plants
from testbed.clusters import wait_until
from testbed.standins import Oracle
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.demo.drawings import example
from vl_serve.cli import main

pytestmark = pytest.mark.slow

FLAGS = "--device cpu --async-scheduling --max-num-seqs 2 --max-num-batched-tokens 16 --max-num-batched-patches 256"


@pytest.fixture(scope="module")
def replays(tmp_path_factory):
    return tmp_path_factory.mktemp("tuned") / "replays"


@pytest.fixture(scope="module")
def service(replays):
    pytest.importorskip("triton")
    environment = {"PYTHONPATH": str(plants.FOLDER), "PLANT": "recorder wrong_kernel", "REPLAYS": str(replays)}
    with launched("demo", *FLAGS.split(), environment=environment | {"TRITON_INTERPRET": "1"}) as service:
        yield service
        print(service.output())


def test_it_answers_about_a_picture_as_transformers_does_from_replayed_steps(service, replays):
    question, oracle = example(7, "colour", (112, 112)), Oracle(DEMO_FOLDER)
    content = [{"type": "image", "image": question.drawings[0].image()}, {"type": "text", "text": question.question}]
    expected = oracle.answer([{"role": "user", "content": content}], 16)
    replays.write_text("")  # the self-test's own

    with OpenAI(base_url=f"{service.url}/v1", api_key="none") as client:
        # A stream that cannot end first, so that the picture's prefill shares its steps with a decode.
        talk = client.completions.create(
            model="demo", prompt="Hi", max_tokens=999, stream=True, extra_body={"ignore_eos": True}
        )
        with talk:
            next(talk)
            answer = client.chat.completions.create(model="demo", messages=question.messages(), logprobs=True)
    (choice,) = answer.choices
    assert choice.message.content == expected.text == question.answer
    assert answer.usage.prompt_tokens == len(expected.prompt_ids)
    for entry, token, logprobs in zip(choice.logprobs.content, expected.token_ids, expected.logprobs, strict=False):
        assert entry.logprob == pytest.approx(logprobs[token].item(), abs=1e-3)
    assert {"vision", "mixed", "decode"} <= set(replays.read_text().split())


def test_the_wrong_kernel_is_logged_and_counted(service):
    def counted():
        lines = httpx.get(f"{service.url}/metrics").text.splitlines()
        return [line for line in lines if 'kernel="swiglu"' in line and 'candidate="swapped_halves"' in line]

    wait_until(counted)
    assert counted()[0].endswith(" 1.0")
    assert "swiglu/swapped_halves failed the self-test" in service.output()
    assert "swiglu: triton chosen" in service.output() and "step: cuda_graphs chosen" in service.output()


def test_doctor_prints_versions_the_plan_and_the_self_test(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    for part in ("torch 2.", "NVIDIA driver", "KV cache", "Kernel self-test on CPU in float32", "all checks pass"):
        assert part in printed


def test_doctor_says_why_an_engine_cannot_start(capsys):
    assert main(["doctor", "demo", "--device", "cpu", "--attention-backend", "cudnn"]) == 1
    printed = capsys.readouterr().out
    assert "Memory plan" in printed and "The engine cannot start: The attention backend is pinned to cudnn" in printed
