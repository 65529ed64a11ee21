import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.serve.servers import CHAT, HELLO, serving
from vl_engine.demo.drawings import example
from vl_serve.http.routes import ROUTES

# Values that fit the document are still refused by the context, the vocabulary and the limits, which it cannot state.
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
CHECKS += ",negative_data_rejection,unsupported_method,ignored_auth"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_departure_from_the_document(demo_engine, tmp_path):
    with serving(demo_engine, keys=("secret",), max_model_len=96, max_n=4) as api:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json"]
        command += ["--header", "Authorization: Bearer secret", "--checks", CHECKS, "--seed", "1", "--no-color"]
        command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "25", "--generation-database", "none"]
        command += ["--suppress-health-check", "all", "--max-redirects", "0"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-8000:]
    assert (
        f"Tested: {sum(not route.admin for route in ROUTES.values()) - 1}" in result.stdout
    )  # all but the document itself


def test_a_full_request_and_its_answers_fit_the_document(api):
    document = api.get("/openapi.json").json()

    def check(value, name):
        jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": document["components"]})

    fields = {"logprobs": True, "top_logprobs": 2, "return_regions": True, "return_timings": True, "n": 2}
    messages = example(1, "locate").messages()
    check({"messages": messages, **fields}, "ChatRequest")
    check({"messages": messages, "structured_outputs": {"regex": "a", "disable_any_whitespace": None}}, "ChatRequest")
    check(api.chat(messages, **fields), "ChatCompletion")
    for chunk in api.chat_chunks(messages, stream_options={"include_usage": True}, **fields):
        check(chunk, "ChatCompletionChunk")
    check(api.post(CHAT, json={"messages": HELLO, "n": 0}).json(), "ErrorResponse")
    assert "securitySchemes" not in document["components"]
