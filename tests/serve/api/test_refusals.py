import json
import socket

import pytest

from tests.serve.servers import CHAT, COMPLETIONS, HELLO, serving
from vl_engine.demo.drawings import example

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def showing(*urls):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": None}, "messages", "is required"),
        ({"messages": "Hello"}, "messages", "list"),
        ({"messages": ["Hello"]}, "messages[0]", "must be an object"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role", "user"),
        ({"messages": [{"role": "user", "content": "a " * 50_000}]}, "messages", "max_model_len"),
        ({"temprature": 0}, "temprature", "Did you mean 'temperature'?"),
        ({"topP": 1}, "topP", "Did you mean 'top_p'?"),
        ({"maxTokens": 1}, "maxTokens", "Did you mean 'max_tokens'?"),
        ({"sede": 1}, "sede", "Did you mean 'seed'?"),
        ({"N": 2}, "N", "Did you mean 'n'?"),
        ({"max_new_tokens": 1}, "max_new_tokens", "Use max_tokens."),
        ({"guided_decoding": {"regex": "a"}}, "guided_decoding", "Use structured_outputs."),
        ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern", "Use structured_outputs."),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size", "Use vllm_xargs."),
        ({"extra_body": {"top_k": 1}}, "extra_body", "at the top level"),
        ({f"x{number}": 1 for number in range(65)}, "x64", "At most 64"),
        ({"prompt_logprobs": 21}, "prompt_logprobs", "from 0 to 20"),
        ({"allowed_token_ids": []}, "allowed_token_ids", "empty"),
        ({"allowed_token_ids": [10**9]}, "allowed_token_ids", "from 0 to"),
        ({"bad_words": [""]}, "bad_words", "1 to 128 characters"),
        ({"bad_words": ["a"] * 1025}, "bad_words", "at most 1024"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 10**6}, "truncate_prompt_tokens", "max_tokens must be below"),
        ({"logprob_token_ids": [1] * 129}, "logprob_token_ids", "at most 128"),
        ({"stream_options": {"include_usag": True}}, "stream_options.include_usag", "'include_usage'"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"logit_bias": {"1": float("-inf")}}, "logit_bias.1", "finite"),
        ({"temperature": -1}, "temperature", "from 0 to 100"),
        ({"temperature": 10**400}, "temperature", "number"),
        ({"temperature": "hot"}, "temperature", "must be a number"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_tokens": 1.5}, "max_tokens", "must be an integer"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "at least 1"),
        ({"n": 1280}, "n", "max_n"),
        ({"stop": 5}, "stop", "a string or a list of strings"),
        ({"stop": ["a"] * 640}, "stop", "max_stop_strings"),
        ({"stop_token_ids": [10**9]}, "stop_token_ids", "from 0 to"),
        ({"logit_bias": {"red": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "from 0 to"),
        ({"logit_bias": {"1": 1, "2": 101}}, "logit_bias", "from -100 to 100"),
        ({"logit_bias": dict.fromkeys(range(2**18 + 1), 1)}, "logit_bias", "at most 262144"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "'json_schema'"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "is required"),
        ({"guided_regex": "("}, "guided_regex", "regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "only one"),
        ({"structured_outputs": {}}, "structured_outputs", "exactly one"),
        ({"tool_choice": "required"}, "tool_choice", "tools"),
        ({"tools": [TOOL], "guided_regex": "a"}, "guided_regex", "JSON"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        ({"prompt_embeds": "AAAA"}, "prompt_embeds", "not supported"),
        ({"best_of": 4}, "best_of", "not supported"),
        ({"use_beam_search": True}, "use_beam_search", "not supported"),
        ({"modalities": ["audio"]}, "modalities", "not supported"),
    ],
)
def test_a_bad_field_is_named(api, fields, param, words):
    for stream in (False, True):
        error = api.refusal({"messages": HELLO, "stream": stream, **fields})
        assert (error["param"], error["type"]) == (param, "invalid_request_error")
        assert words in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (COMPLETIONS, {"prompt": []}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt", "a list of either"),
        (COMPLETIONS, {"prompt": [10**9]}, "prompt", "from 0 to"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": "<|image_pad|>"}, "prompt", "placeholder"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0}, "max_tokens", "at least 1"),
        (COMPLETIONS, {"prompt": "a", "tools": [TOOL]}, "tools", "Use /v1/chat/completions"),
        ("/tokenize", {}, "prompt", "exactly one"),
        ("/detokenize", {"tokens": [-1]}, "tokens", "from 0 to"),
        ("/detokenize", {"tokens": [1] * 100_000}, "tokens", "max_model_len"),
    ],
)
def test_the_other_endpoints_name_a_bad_field_too(api, path, body, param, words):
    error = api.refusal(body, path)
    assert error["param"] == param and words in error["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [}', "column 15"),
        (b"[]", "JSON object"),
        (b'{"user": "\xff"}', "UTF-8"),
        (b'{"top_p": 1e999}', "top_p must be a finite number"),
        (b'{"n": %s}' % (b"1" * 5000), "too many digits"),
    ],
)
def test_a_body_that_is_not_json_is_explained(api, body, words):
    assert words in api.refusal(body)["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_is_read_whatever_its_content_type(api, encoding):
    body = json.dumps({"messages": HELLO, "guided_choice": ["é红"]}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    response = api.post(CHAT, content=body.encode(encoding), headers={"content-type": "text/plain"})
    assert response.json()["choices"][0]["message"]["content"] == "é红"


def test_a_picture_that_breaks_in_the_engine_fails_alone_and_with_a_status(api):
    question = example(1, "colour", (640, 480))
    url = question.drawings[0].data_url()
    for stream in (False, True):
        assert "damaged" in api.refusal({"messages": showing(url[: url.index(",") + 401]), "stream": stream})["message"]
    assert api.chat(question.messages())["choices"][0]["finish_reason"] == "stop"


def test_media_are_counted_across_turns_and_private_urls_refused_with_nothing_fetched(demo_engine):
    with socket.create_server(("127.0.0.1", 0)) as host:
        url = f"http://127.0.0.1:{host.getsockname()[1]}/a.png"
        with serving(demo_engine, limit_mm_per_prompt="image=2,video=0", allow_private_media_urls=True) as api:
            messages = [*showing(url, url), {"role": "assistant", "content": "Two."}, *showing(url)]
            assert "limit_mm_per_prompt" in api.refusal({"messages": messages})["message"]
        with serving(demo_engine) as api:
            assert "allow_private_media_urls" in api.refusal({"messages": showing(url)})["message"]
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


def test_a_trailing_slash_is_ignored_and_a_wrong_method_names_the_right_one(api):
    assert api.post(f"{CHAT}/", json={"messages": HELLO, "max_tokens": 1}).status_code == 200
    assert api.get("/v1/models/").json() == api.get("/v1/models").json()
    response = api.post("/v1/models/org/name")
    assert (response.status_code, response.headers["allow"]) == (405, "GET, HEAD")
    assert response.json()["error"]["message"] == "/v1/models/{model} takes GET."


def test_unknown_routes_and_methods_get_openai_errors(api):
    assert "must end in /v1" in api.refusal({}, "/chat/completions", 404)["message"]
    response = api.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert api.post(CHAT, content=b"a", headers={"content-encoding": "gzip"}).status_code == 415
    assert api.head("/health").status_code == 200
