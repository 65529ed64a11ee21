"""`python -m vl_serve.demo [MODEL] [flags]`: serves a model, asks it about a picture, and stays up."""

import base64
import contextlib
import http.client
import json
import sys
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.demo.drawings import example
from vl_engine.errors import StartupError
from vl_serve.cli import main, parse
from vl_serve.demo import DEFAULT_MODEL, PHOTO
from vl_serve.http.keys import keys_in_environment

_FEW_TILES = ["--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}']  # at most 5 in place of 17
_RETRY_S = 3.0
_ANSWER_TOKENS = 96


def default_model() -> list[str]:
    """The arguments that serve SmolVLM, once it has been downloaded, or else the embedded model."""
    print(f"Getting {DEFAULT_MODEL} (0.5 GB) from the model hub, unless it is cached.", flush=True)
    try:
        Checkpoint(DEFAULT_MODEL, retry_s=_RETRY_S).weight_files()
    except StartupError as error:
        print(f"{error}\nServing the embedded model `demo` instead. It knows only drawn shapes.", flush=True)
        return ["demo"]
    return [DEFAULT_MODEL, *_FEW_TILES]


def question_for(model: str) -> tuple[str, str, list[dict[str, Any]]]:
    """What the picture is, the question, and the messages that ask it."""
    if model == "demo":
        drawn = example(1, "describe", (448, 448))
        shapes = ", ".join(f"{shape.label} ({shape.place})" for shape in drawn.drawings[0].shapes)
        return f"Drawing:  {shapes}", drawn.question, drawn.messages()
    question = "Describe this photo in one sentence."
    url = "data:image/jpeg;base64," + base64.b64encode(PHOTO.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return f"Photo:    {PHOTO}", question, [{"role": "user", "content": content}]


def ask(model: str, url: str) -> None:
    if url.startswith("https:"):  # its certificate is for other names, and it may ask clients for theirs
        return
    picture, question, messages = question_for(model)
    headers = {"Authorization": f"Bearer {keys[0]}"} if (keys := keys_in_environment()) else {}
    body = {"messages": messages, "temperature": 0, "max_tokens": _ANSWER_TOKENS}
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)  # a large model on a CPU takes minutes
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    reply = json.load(connection.getresponse())
    connection.close()
    answer = reply["error"]["message"] if "error" in reply else reply["choices"][0]["message"]["content"] or ""
    print(f"\n{picture}\nQuestion: {question}\nAnswer:   {answer.strip()}\n")
    print(f"The playground is at {url}/ and the OpenAI API at {url}/v1. Ctrl-C stops the server.", flush=True)


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if not arguments or arguments[0].startswith("-"):
        with contextlib.suppress(StartupError):  # `main` reports a bad value
            parse(["serve", "demo", *arguments])  # so that --help or a mistyped flag ends the program before a download
        arguments = [*default_model(), *arguments]
    sys.exit(main(["serve", *arguments], when_ready=partial(ask, arguments[0])))
