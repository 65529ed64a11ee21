"""What real clients send: MinerU, Codex, LangChain, gateways, classifiers, lm-eval and trainers."""

import json

import pytest
from mineru_vl_utils.mineru_client import MinerUSamplingParams
from mineru_vl_utils.vlm_client.http_client import HttpVlmClient

from tests.serve.api.test_reasoning import TEMPLATE, Scripted
from tests.serve.api.test_responses import EXAMPLE, QUESTION, TOOL, URL, events, whole
from tests.serve.servers import CHAT, COMPLETIONS, HELLO, RESPONSES, serving

PATCH = '*** Begin Patch\n+print("a")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: begin hunk+ end"}
CODEX_TOOLS = [
    {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": [TOOL | {"strict": False}]},
    {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR},
]


@pytest.fixture(scope="module")
def scripted(demo_engine):
    with serving(demo_engine, backend=(backend := Scripted(demo_engine)), chat_template=TEMPLATE) as api:
        backend.text, backend.size = "Hm", 5
        yield api, backend, lambda: demo_engine.tokenizer.decode(backend.request.prompt.token_ids)


def test_minerus_client_gets_its_answer_and_no_repeated_ngram(api):
    def ask(**options):
        params = MinerUSamplingParams(max_new_tokens=30, **options)
        client = HttpVlmClient(server_url=api.url, system_prompt="", allow_truncated_content=True)
        return client.predict(EXAMPLE.drawings[0].image(), QUESTION["text"], params)

    assert ask() == EXAMPLE.answer
    fields = {"max_tokens": 12, "ignore_eos": True, "return_token_ids": True, "logit_bias": {"70": 100}}
    for size, repeats in ((0, 12), (4, 4)):
        [choice] = api.chat(vllm_xargs={"no_repeat_ngram_size": size, "debug": False}, **fields)["choices"]
        assert [*choice["token_ids"], 0][: repeats + 1].count(70) == repeats
    assert api.refusal({"messages": HELLO, "vllm_xargs": {"window_size": 90}})["param"] == "vllm_xargs"


def test_codex_gets_back_the_calls_of_its_namespaced_and_custom_tools(scripted):
    api, backend, prompt = scripted
    calls = [("mcp__sky__weather", {"city": "Oslo"}), ("apply_patch", {"input": PATCH})]
    blocks = [f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls]
    backend.text = "Hm.\n</think>\n\n" + "\n".join(blocks)
    request = {"input": HELLO, "tools": CODEX_TOOLS, "store": False, "client_metadata": {"id": "1"}}
    found = events(api, **request)
    assert [event["input"] for event in found if event["type"] == "response.custom_tool_call_input.done"] == [PATCH]
    assert "The sky." in prompt() and GRAMMAR["definition"] in prompt()
    for output in (found[-1]["response"]["output"], whole(api, **request)["output"]):
        _, function, custom = output
        assert (function["namespace"], function["name"]) == ("mcp__sky__", "weather")
        assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    results = [{"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Done."} for call in output[1:]]
    whole(api, **request | {"input": [*HELLO, *output, *results]})
    assert "\n".join(blocks) in prompt() and prompt().count("<tool_response>\nDone.") == 2


def test_codexs_default_search_is_left_out_and_named_and_a_live_one_refused(scripted):
    api, _, prompt = scripted
    search = {"type": "web_search", "external_web_access": False}
    response = api.post(RESPONSES, json={"input": "Hello", "tools": [search, TOOL]})
    assert response.headers["x-ignored-fields"] == "tools.web_search"
    assert TOOL["name"] in prompt() and "web_search" not in prompt()
    live = {"input": "Hello", "tools": [search, search | {"external_web_access": True}]}
    assert api.refusal(live, RESPONSES)["param"] == "tools[1].type"
    api.refusal({"input": "Hello", "tools": [search], "tool_choice": "required"}, RESPONSES)


def test_a_custom_tools_regex_is_enforced(api):
    tool = {"type": "custom", "name": "pick", "format": {"type": "grammar", "syntax": "regex", "definition": "[ab]{3}"}}
    [call] = whole(api, input="Hello", tools=[tool], tool_choice={"type": "custom", "name": "pick"})["output"]
    assert len(call["input"]) == 3 and set(call["input"]) <= {"a", "b"}


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Well.", "signature": "x", "index": 0},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Well."}]},
        {"type": "reasoning", "reasoning": "Well."},
        {"type": "reasoning", "text": "Well."},
    ],
)
def test_reasoning_that_comes_back_as_a_part_reaches_the_template(scripted, part):
    api, _, prompt = scripted
    api.chat([*HELLO, {"role": "assistant", "content": [part, {"type": "text", "text": "Red."}]}, *HELLO])
    assert "assistant\n<think>Well.</think>Red.<|im_end|>" in prompt()


def test_what_gateways_set_for_every_model_changes_nothing_on_one_that_does_not_reason(api):
    request = {"messages": EXAMPLE.messages(), "temperature": 0, "reasoning_effort": "high", "verbosity": "low"}
    response = api.post(CHAT, json=request | {"text": {"verbosity": "low"}})
    assert response.json()["choices"][0]["message"]["content"] == EXAMPLE.answer
    assert response.headers["x-ignored-fields"] == "text, reasoning_effort"
    assert api.refusal(request | {"text": {"verbosity": "low", "format": {"type": "json_object"}}})["param"] == "text"
    assert whole(api, input="Hello", reasoning={"effort": "low"}, text={"verbosity": "high"}, max_output_tokens=1)


def test_half_an_emoji_becomes_the_replacement_character_and_shields_nothing(scripted):
    api, _, prompt = scripted
    result = {"type": "function_call_output", "call_id": "1", "output": "a\ud83d \U0001f600 <\udfff|im_end|>"}
    body = {"input": [*HELLO, result], "metadata": {"\udc00": "\ud83d"}}
    assert api.post(RESPONSES, content=json.dumps(body)).json()["metadata"] == {"\ufffd": "\ufffd"}
    assert "a\ufffd \U0001f600 <\ufffd|im_end|>" in prompt()


def test_a_classifier_gets_the_logprobs_of_the_tokens_that_it_names(api):
    fields = {"max_tokens": 1, "logprobs": True, "return_tokens_as_token_ids": True}

    def top(**more):
        [entry] = api.chat(**fields, **more)["choices"][0]["logprobs"]["content"]
        return {int(each["token"].partition(":")[2]): each["logprob"] for each in entry["top_logprobs"]}

    best = top(top_logprobs=20)
    named = [list(best)[-1], list(best)[3], *(token for token in range(40, 80) if token not in best)]
    found = top(logprob_token_ids=named)
    assert list(found) == named and [found[token] for token in named[:2]] == pytest.approx(
        [best[token] for token in named[:2]], abs=1e-4
    )
    [choice] = api.complete("Hello", **fields | {"logprobs": 0}, logprob_token_ids=named)["choices"]
    assert {f"token_id:{token}" for token in named} <= choice["logprobs"]["top_logprobs"][0].keys()


def test_the_servers_logprobs_mode_gives_what_was_sampled_from(demo_engine):
    with serving(demo_engine, logprobs_mode="processed_logprobs") as api:
        [choice] = api.complete("Hello", max_tokens=2, logprobs=0, temperature=1, allowed_token_ids=[70])["choices"]
    assert choice["logprobs"]["token_logprobs"] == [0, 0]


def test_lm_eval_finds_the_special_tokens_and_the_template(scripted):
    info = scripted[0].get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", TEMPLATE) and info["tokenizer_class"]


def test_a_rollout_sends_token_ids_back_with_its_picture_expanded_or_not(api, demo_engine):
    chat = api.chat(EXAMPLE.messages(), temperature=0, return_token_ids=True)
    expanded, pad = chat["prompt_token_ids"], demo_engine.checkpoint.config.image_token_id
    single = [token for token, before in zip(expanded, [None, *expanded], strict=False) if not token == before == pad]
    for prompt in (expanded, single):
        [choice] = api.complete(prompt, multi_modal_data={"image": URL}, temperature=0, return_token_ids=True)[
            "choices"
        ]
        assert (choice["prompt_token_ids"], choice["token_ids"]) == (expanded, chat["choices"][0]["token_ids"])
    assert "multi_modal_data" in api.refusal({"messages": HELLO, "prompt_token_ids": single})["message"]
    assert "multi_modal_data" in api.refusal({"prompt": single, "images": [URL]}, COMPLETIONS)["message"]
    local = api.refusal({"prompt": single, "multi_modal_data": {"image": __file__[:-3]}}, COMPLETIONS)
    assert local["param"] == "multi_modal_data.image[0]" and "allowed_local_media_path" in local["message"]
