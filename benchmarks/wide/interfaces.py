"""Sends requests through each interface that users call, and times the answers."""

import asyncio
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

from benchmarks.service import RunningService, started
from benchmarks.wide.results import Answer
from benchmarks.wide.systems import Launch
from vl_serve.bench.workloads import Body

TIMEOUT_S = 1800  # for a start, a request or a batch job
_VALUES_KEPT = 32  # of a vector, by which the systems' results can be compared

Timed = tuple[float, list[Answer]]  # the seconds from the first request to the end of the last answer


class NoAnswerError(Exception):
    """A system did not start, refused a request or broke off."""


@contextmanager
def running(launch: Launch, interface: str, log: Path) -> Iterator[RunningService]:
    """The process behind an interface other than `batch`, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with _logged([*(launch.llm if interface == "llm" else launch.serve), "--port", str(port)], launch, log) as service:
        service.url = f"http://127.0.0.1:{port}"

        def is_ready() -> bool:
            with suppress(OSError):
                service.get("/health")
                return True
            return False

        try:
            service.wait_for(is_ready, TIMEOUT_S)
        except RuntimeError:
            raise NoAnswerError(f"It did not start. See {log}.") from None
        yield service


def memory_mib(service: RunningService) -> float:
    """The proportional set size of all its processes, which counts a shared page once."""
    total = 0
    for process in service.processes():
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


def ask(url: str, interface: str, bodies: Sequence[Body], concurrency: int | None) -> Timed:
    async def run() -> Timed:
        async with aiohttp.ClientSession(
            url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(TIMEOUT_S), read_bufsize=2**22
        ) as session:
            if interface == "llm":
                return await _call_llm(session, bodies, concurrency or len(bodies))
            send = {"chat": _chat, "responses": _respond, "embeddings": _embed, "rerank": _rerank}[interface]
            return await _send_all(lambda body: send(session, body), bodies, concurrency or len(bodies))

    try:
        return asyncio.run(run())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise NoAnswerError(repr(error)) from None


def run_batch_job(launch: Launch, bodies: Sequence[Body], log: Path) -> Timed:
    """Times the whole command, as its user waits for it."""
    with tempfile.TemporaryDirectory() as folder:
        requests, results = Path(folder, "requests.jsonl"), Path(folder, "results.jsonl")
        lines = (
            {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body}
            for index, body in enumerate(bodies)
        )
        requests.write_text("".join(json.dumps(line) + "\n" for line in lines))
        start = time.perf_counter()
        with _logged([*launch.batch, "-i", str(requests), "-o", str(results)], launch, log) as job:
            with suppress(subprocess.TimeoutExpired):
                job.process.wait(TIMEOUT_S)
            seconds = time.perf_counter() - start
        if job.process.returncode:
            raise NoAnswerError(f"The job failed. See {log}.")
        records = sorted(map(json.loads, results.read_bytes().splitlines()), key=lambda each: int(each["custom_id"]))
    if errors := [record["error"] for record in records if record["error"]]:
        raise NoAnswerError(str(errors[0]))
    completions = (record["response"]["body"] for record in records)
    return seconds, [_chat_answer(each["choices"][0]["message"]["content"], each["usage"]) for each in completions]


@contextmanager
def _logged(command: list[str], launch: Launch, log: Path) -> Iterator[RunningService]:
    with started(command, launch.environment) as service:
        try:
            yield service
        finally:
            with log.open("a") as file:
                print(command, service.output(), sep="\n", file=file)


async def _send_all(send: Callable[[Body], Awaitable[Answer]], bodies: Sequence[Body], concurrency: int) -> Timed:
    slots = asyncio.Semaphore(concurrency)

    async def send_in_turn(body: Body) -> Answer:
        async with slots:
            return await send(body)

    start = time.perf_counter()
    answers = await asyncio.gather(*map(send_in_turn, bodies))
    return time.perf_counter() - start, answers


async def _call_llm(session: aiohttp.ClientSession, bodies: Sequence[Body], at_once: int) -> Timed:
    seconds, answers = 0.0, []
    for first in range(0, len(bodies), at_once):
        async with session.post("/", json=bodies[first : first + at_once]) as response:
            await _check_status(response)
            call = await response.json(content_type=None)
        seconds += call["seconds"]
        answers += [Answer(**answer) for answer in call["answers"]]
    return seconds, answers


async def _chat(session: aiohttp.ClientSession, body: Body) -> Answer:
    pieces, usage = [], None
    async for chunk in _events(session, "/v1/chat/completions", body | {"stream_options": {"include_usage": True}}):
        pieces += [choice["delta"].get("content") or "" for choice in chunk["choices"]]
        usage = chunk.get("usage") or usage
    if not usage:
        raise NoAnswerError("The stream ended before the answer did.")
    return _chat_answer("".join(pieces), usage)


def _chat_answer(text: str | None, usage: Body) -> Answer:
    return Answer(
        text=text or "",
        prompt_tokens=usage["prompt_tokens"],
        output_tokens=usage["completion_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        accepted_draft_tokens=(usage.get("completion_tokens_details") or {}).get("accepted_prediction_tokens"),
    )


async def _respond(session: aiohttp.ClientSession, body: Body) -> Answer:
    events = [event async for event in _events(session, "/v1/responses", _as_responses_request(body))]
    if not (events and (usage := events[-1].get("response", {}).get("usage"))):
        raise NoAnswerError("The stream ended before the answer did.")
    return Answer(
        text="".join(event["delta"] for event in events if event["type"] == "response.output_text.delta"),
        prompt_tokens=usage["input_tokens"],
        output_tokens=usage["output_tokens"],
        cached_tokens=usage["input_tokens_details"]["cached_tokens"],
    )


def _as_responses_request(body: Body) -> Body:
    request = dict(body, store=False)
    request["input"] = [
        turn | {"content": [_as_input_part(part) for part in turn["content"]]} for turn in request.pop("messages")
    ]
    request["max_output_tokens"] = request.pop("max_completion_tokens")
    if request.pop("logprobs", False):
        request["include"] = ["message.output_text.logprobs"]
    if format := request.pop("response_format", None):
        request["text"] = {"format": {"type": "json_schema", **format["json_schema"]}}
    return request


def _as_input_part(part: Body) -> Body:
    match part["type"]:
        case "text":
            return part | {"type": "input_text"}
        case "image_url":
            return part | {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
        case "video_url":
            return {"type": "input_video", "video_url": part["video_url"]["url"]}
        case _:
            return {"type": "input_file", **part["file"]}


async def _embed(session: aiohttp.ClientSession, body: Body) -> Answer:
    response = await _whole(session, "/v1/embeddings", body)
    return _pooled_answer(response["data"][0]["embedding"][:_VALUES_KEPT], response["usage"])


async def _rerank(session: aiohttp.ClientSession, body: Body) -> Answer:
    response = await _whole(session, "/v1/rerank", body)
    results = sorted(response["results"], key=lambda result: result["index"])
    return _pooled_answer([result["relevance_score"] for result in results], response["usage"])


def _pooled_answer(values: Sequence[float], usage: Body) -> Answer:
    return _chat_answer(" ".join(f"{value:.5f}" for value in values), usage | {"completion_tokens": 0})


async def _whole(session: aiohttp.ClientSession, path: str, body: Body) -> Body:
    async with session.post(path, json=body) as response:
        await _check_status(response)
        return await response.json()


async def _events(session: aiohttp.ClientSession, path: str, body: Body) -> AsyncIterator[Body]:
    async with session.post(path, json=body | {"stream": True}) as response:
        await _check_status(response)
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if event.get("error"):
                    raise NoAnswerError(str(event["error"]))
                yield event


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise NoAnswerError(f"HTTP {response.status}: {(await response.text())[:400]}")
