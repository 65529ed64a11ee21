"""Adapters over HTTP, on one engine. tests/serve/cluster has what takes a fleet."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from demo import spanish_answers
from testbed.adapter_files import RENAMINGS, random_adapter, renaming_adapter, write_adapter
from testbed.clusters import wait_until
from testbed.deployed import paused
from tests.serve.servers import CHAT, HELLO, Api, joined, serving, start_engine
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.demo.drawings import example
from vl_engine.errors import StartupError
from vl_serve.fleet.settings import FleetSettings
from vl_serve.http.keys import ADMIN_KEY_VARIABLE, KEY_VARIABLES, ApiKeys

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
LISTED = {"spanish": str(spanish_answers.FOLDER)}
QUESTION = example(0, "colour")


@pytest.fixture(scope="module")
def engine():
    with start_engine("demo", enable_lora=True, max_loras=2) as engine:
        yield engine


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return tmp_path_factory.mktemp("sources")


@pytest.fixture(scope="module")
def api(engine, sources):
    settings = {"lora_modules": LISTED, "allowed_lora_sources": str(sources)}
    with serving(engine, keys=("user",), admin_keys=("admin",), **settings) as api:
        yield api


@pytest.fixture(scope="module")
def admin(api):
    with contextlib.closing(Api(api.url, "admin")) as admin:
        yield admin


def names(api):
    return [model.id for model in api.openai.models.list()]


def test_the_trained_adapter_names_colours_in_spanish_while_the_base_beside_it_does_not(engine):
    """The service has no catalog here, as in a batch job."""
    questions = [example(seed, "colour") for seed in range(60)]
    with serving(engine, lora_modules=LISTED) as api, ThreadPoolExecutor(16) as pool:
        asked = [(question.messages(), model) for question in questions for model in ("spanish", "demo")]
        answers = list(pool.map(lambda each: api.text(each[0], model=each[1]), asked))
    assert answers[::2] == [spanish_answers.answer(question) for question in questions]
    assert answers[1::2] == [question.answer for question in questions]
    assert len(set(answers)) == 12


def test_every_route_takes_its_name_and_it_is_listed_logged_and_counted(api, request_log):
    expected, messages = spanish_answers.answer(QUESTION), QUESTION.messages()
    chunks = api.chat_chunks(messages, model="spanish")
    assert (joined(chunks), chunks[0]["model"]) == (expected, "spanish")
    image, text = messages[0]["content"]
    parts = [{"type": "input_image", "image_url": image["image_url"]["url"]}, {**text, "type": "input_text"}]
    response = api.openai.responses.create(model="spanish", input=[{"role": "user", "content": parts}])
    assert (response.output_text, response.model) == (expected, "spanish")
    ours, base = (api.complete("It", model=model, logprobs=0, max_tokens=1) for model in ("spanish", "demo"))
    assert ours["model"] == "spanish" and ours["choices"][0]["logprobs"] != base["choices"][0]["logprobs"]
    assert api.post("/tokenize", json={"model": "spanish", "prompt": "It is"}).json()["count"] == 2
    assert api.refusal({"model": "french", "messages": HELLO}, status=404)["code"] == "model_not_found"

    cards = [(model.id, model.root, model.parent) for model in api.openai.models.list()]
    assert cards == [("demo", "demo", None), ("spanish", LISTED["spanish"], "demo")]
    assert api.openai.models.retrieve("spanish").parent == "demo"
    logged = [line for line in map(json.loads, request_log()) if line.get("model") == "spanish"]
    samples = [each for family in text_string_to_metric_families(api.get("/metrics").text) for each in family.samples]
    counted = {(s.name, s.labels.get("status")): s.value for s in samples if s.labels.get("adapter") == "spanish"}
    assert counted["vl_adapter_requests_total", "2xx"] == len(logged) == 3
    assert counted["vl_adapter_output_tokens_total", None] == sum(line["output_tokens"] for line in logged)
    assert counted["vl_adapter_open_requests", None] == 0


def test_an_adapter_is_loaded_replaced_by_overwriting_and_unloaded_while_a_request_finishes_on_the_first(
    api, admin, engine, sources
):
    def ask():
        return api.text(QUESTION.messages(), model="team/renamed")

    first, second = (f"It is {renaming[QUESTION.target.colour]}." for renaming in (RENAMINGS[0], RENAMINGS[-1]))
    assert first != second
    body = {"lora_name": "team/renamed", "lora_path": str(renaming_adapter(sources / "renamed", RENAMINGS[0]))}
    assert admin.post(LOAD, json=body).text == "Success: LoRA adapter 'team/renamed' added successfully."
    assert "set load_inplace" in admin.refusal(body, LOAD)["message"]
    with ThreadPoolExecutor(1) as pool:
        with paused([psutil.Process(engine.info.pids[0])]):  # so it has not read the first version yet
            running = pool.submit(ask)
            wait_until(lambda: 'open_requests{adapter="team/renamed",ingress="local"} 1' in api.get("/metrics").text)
            renaming_adapter(sources / "renamed", RENAMINGS[-1])
            assert admin.post(LOAD, json=body | {"load_inplace": True}).status_code == 200
            shutil.rmtree(sources / "renamed")
        assert (running.result(), ask()) == (first, second)
    assert admin.post(UNLOAD, json={"lora_name": "team/renamed"}).status_code == 200
    assert "team/renamed" not in names(api) and "team/renamed" not in api.get("/metrics").text
    api.refusal({"model": "team/renamed", "messages": HELLO}, status=404)
    assert admin.refusal({"lora_name": "team/renamed"}, UNLOAD, 404)["param"] == "lora_name"


def test_a_faulty_adapter_is_refused_with_the_cause_and_the_one_it_would_replace_serves_on(api, admin, sources):
    pair = torch.ones(4, 128), torch.ones(128, 4)
    write_adapter(sources / "wrong-base", {"model.layers.0.self_attn.q_proj": (torch.ones(4, 96), torch.ones(96, 4))})
    write_adapter(sources / "unknown", {"model.layers.0.self_attn.q_proj": pair, "model.layers.0.gadget": pair})
    random_adapter(sources / "high-rank", DEMO_FOLDER, 0, rank=17)
    cut = random_adapter(sources / "cut", DEMO_FOLDER, 0) / "adapter_model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    (sources / "door").symlink_to(spanish_answers.FOLDER)
    causes = {
        "wrong-base": "base",
        "high-rank": "rank 17, and max_lora_rank is 16",
        "unknown": "gadget",
        "cut": "adapter_model.safetensors",
        "missing": "is not a folder within allowed_lora_sources",
        "door": "is outside allowed_lora_sources",
        LISTED["spanish"]: "is outside allowed_lora_sources",
    }
    for path, cause in causes.items():
        error = admin.refusal({"lora_name": "spanish", "lora_path": path, "load_inplace": True}, LOAD)
        assert cause in error["message"] and error["param"] == "lora_path", error
        assert api.text(QUESTION.messages(), model="spanish") == spanish_answers.answer(QUESTION)
    assert "base model's name" in admin.refusal({"lora_name": "demo", "lora_path": "cut"}, LOAD)["message"]
    assert admin.refusal({"lora_name": "a"}, LOAD)["message"] == "lora_path is required."
    assert names(api) == ["demo", "spanish"]


@pytest.mark.parametrize("path", [LOAD, UNLOAD, f"{UNLOAD}/"])
def test_only_the_admin_key_opens_the_two_routes_and_it_opens_no_other(api, admin, engine, sources, path):
    body = {"lora_name": "spanish"}
    assert api.refusal(body, path, 403)["code"] == "admin_key_required"
    admin.refusal({"messages": HELLO}, CHAT, 401)
    assert api.get("/openapi.json").json()["paths"][path.rstrip("/")]["post"]["security"] == [{"admin": []}]
    with serving(engine, admin_keys=("admin",), allowed_lora_sources=str(sources)) as open_to_all:
        assert ADMIN_KEY_VARIABLE in open_to_all.refusal(body, path, 401)["message"]


def test_the_routes_are_off_unless_sources_are_named_and_then_need_a_key_of_their_own(engine, monkeypatch):
    with serving(engine, admin_keys=("admin",), lora_modules=LISTED) as api:
        api.headers["authorization"] = "Bearer admin"
        for path in (LOAD, UNLOAD):
            assert "allowed_lora_sources" in api.refusal({"lora_name": "spanish"}, path, 404)["message"]
    monkeypatch.delenv(ADMIN_KEY_VARIABLE, raising=False)
    with pytest.raises(StartupError, match=f"set a key in {ADMIN_KEY_VARIABLE}"):
        ApiKeys.from_environment().check_enough_for(FleetSettings(allowed_lora_sources=("/adapters",)))
    for variable in (ADMIN_KEY_VARIABLE, KEY_VARIABLES[0]):
        monkeypatch.setenv(variable, "same")
    with pytest.raises(StartupError, match="must differ"):
        ApiKeys.from_environment()
