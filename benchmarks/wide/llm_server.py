"""Holds vl-serve's or vLLM's `LLM` in that system's own Python, and times its `chat` on posted requests."""

import argparse
import importlib
import json
import time
import traceback
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

Body = dict[str, Any]


class TimedLLM:
    def __init__(self, package: str, model: str, settings: dict[str, Any], adapters: dict[str, str]) -> None:
        self._is_vllm = package == "vllm"
        self._params = importlib.import_module(f"{package}.sampling_params")
        lora_request = importlib.import_module("vllm.lora.request" if self._is_vllm else package).LoRARequest
        self._adapters = {name: lora_request(name, id, path) for id, (name, path) in enumerate(adapters.items(), 1)}
        self._llm = importlib.import_module(package).LLM(model, **settings)

    def chat(self, bodies: list[Body]) -> Body:
        """One call for all of them. The options of a call are those of the first."""
        options = {"mm_processor_kwargs": bodies[0].get("mm_processor_kwargs")}
        if not self._is_vllm:  # vLLM's `chat` takes no salt, so there only the new content avoids the caches
            options["cache_salt"] = bodies[0]["cache_salt"]
        if self._adapters:
            options["lora_request"] = [self._adapters[body["model"]] for body in bodies]
        params = [self._sampling_params(body) for body in bodies]
        start = time.perf_counter()
        results = self._llm.chat([body["messages"] for body in bodies], params, use_tqdm=False, **options)
        seconds = time.perf_counter() - start
        answers = [
            {
                "text": result.outputs[0].text,
                "prompt_tokens": len(result.prompt_token_ids),
                "output_tokens": len(result.outputs[0].token_ids),
                "cached_tokens": result.num_cached_tokens or 0,
            }
            for result in results
        ]
        return {"seconds": seconds, "answers": answers}

    def _sampling_params(self, body: Body) -> Any:
        of_the_call = {"model", "messages", "cache_salt", "mm_processor_kwargs"}
        fields = {name: value for name, value in body.items() if name not in of_the_call}
        fields["max_tokens"] = fields.pop("max_completion_tokens")
        if fields.pop("logprobs", False):
            fields["logprobs"] = fields.pop("top_logprobs", 0)
        if format := fields.pop("response_format", None):
            fields["structured_outputs"] = self._params.StructuredOutputsParams(json=format["json_schema"]["schema"])
        return self._params.SamplingParams(**fields)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=["vl_engine", "vllm"])
    parser.add_argument("model")
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("adapters", type=json.loads)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    serve(TimedLLM(args.package, args.model, args.settings, args.adapters).chat, args.port)


def serve(chat: Callable[[list[Body]], Body], port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:  # the health check
            self.reply(200, "ready")

        def do_POST(self) -> None:
            try:
                self.reply(200, chat(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            except Exception as error:
                traceback.print_exc()
                self.reply(500, repr(error))

        def reply(self, status: int, value: Any) -> None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    main()
