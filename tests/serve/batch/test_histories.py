"""Whatever happens to a job's inputs, its settings and its process, the output ends equal to a fresh run's."""

import contextlib
import csv
import dataclasses
import hashlib
import json
import math
import os
import random
import shutil
from pathlib import Path

import pytest

from benchmarks.pages import read_records
from testbed.answerers import chat_completion, stand_in_model
from tests.serve.batch.jobs import FILES, LINES, PAGES, line, write
from vl_engine.errors import EngineError, RequestError
from vl_serve.batch import answerer, storage, stores

SEEDS = range(int(os.environ.get("HISTORY_SEEDS", "1")))
STEPS = 16
NAMES = ("a", "b", "sub/c", "sub/d")
# Each output, and where its records are.
OUTPUTS = {
    "out.jsonl": "out.jsonl",
    "out.parquet": "out.parquet",
    "out.csv": ".out.csv.jsonl",
    "markdown": "markdown/.vl-serve/records.jsonl",
}


def digest(data):
    return hashlib.sha256(data).hexdigest()[:8]


class Documents:
    words = FILES

    def __init__(self):
        self.contents = {}  # for each good input, what its answers begin with

    def put(self, name, version):
        write(f"in/{name}.pdf", PAGES[version : version + 1 + version % 3])
        self.contents[name] = digest(Path(f"in/{name}.pdf").read_bytes())

    def damage(self, name):
        Path(f"in/{name}.pdf").write_bytes(b"%PDF-1.7")
        self.contents[name] = None

    def remove(self, name):
        os.remove(f"in/{name}.pdf")
        del self.contents[name]

    def content_of(self, body):
        return body["messages"][0]["content"][0]["file"].digest.hex()[:8]

    def answer_in(self, record):
        return record["source"].rpartition("/in/")[2].removesuffix(".pdf"), record["page"], record["text"]

    def options(self, rng):
        return rng.choice([[], [], ["--pages", "1"], ["--prompt", "Other"], ["--max-document-pages", "1"]])


class Lines:
    """A line's version lies partly in its text, and partly in the picture that it names."""

    words = (*LINES, "--allowed-local-media-path", ".")

    def __init__(self):
        self.contents, self._lines = {}, {}

    def put(self, name, version):
        (picture := Path(f"{digest(name.encode())}.png")).write_text(str(version % 2))
        content = [{"type": "image_url", "image_url": {"url": picture.name}}, {"type": "text", "text": version // 2}]
        self.contents[name] = self.content_of(body := {"messages": [{"role": "user", "content": content}]})
        self._save(self._lines | {name: line(name, **body)})

    def damage(self, name):
        self.contents[name] = None
        self._save(self._lines | {name: line(name, "/v1/nothing") if "/" in name else "{not json"})

    def remove(self, name):
        del self.contents[name], self._lines[name]
        self._save(self._lines)

    def content_of(self, body):
        picture, text = body["messages"][0]["content"]
        return f"{Path(picture['image_url']['url']).read_text()}-{text['text']}"

    def answer_in(self, record):
        response = json.loads(found) if isinstance(found := record["response"], str) else found
        return record["custom_id"], 1, response["body"]["choices"][0]["message"]["content"]

    def options(self, rng):
        return []

    def _save(self, lines):
        self._lines = lines
        Path("in.jsonl").write_text("\n".join(lines.values()))


class KilledError(Exception):
    pass


class Faults:
    """After `writes` more writes the job is dead: that write is torn if it can be, and nothing else is written."""

    def __init__(self, monkeypatch):
        self.writes, self.is_failing = math.inf, lambda: False
        for owner, name in (storage.Folder, "write"), (storage.Folder, "remove"), (stores, "replace_file"):
            monkeypatch.setattr(owner, name, self._mortal(getattr(owner, name)))
        monkeypatch.setattr(stores.LineFile, "append", self._mortal(stores.LineFile.append, self._tear))

    def _mortal(self, write, tear=lambda *_: None):
        def mortal(*arguments):
            self.writes -= 1
            if self.writes == -1:
                tear(*arguments)
            if self.writes < 0:
                raise KilledError
            return write(*arguments)

        return mortal

    def _tear(self, store, record):
        with open(store.name, "a") as file:
            file.write(json.dumps(record)[:60])


class Output:
    def __init__(self, folder, name, bucket):
        self._folder, self._name, self._bucket = Path(folder), name, bucket
        self.flags = ["-o", f"{'s3://data/' if bucket else ''}{folder}/{name}"]
        self.flags += ["--output-format", "markdown"] if name == "markdown" else []

    def records(self):
        """Also those of a killed job."""
        if not (path := self._local() / OUTPUTS[self._name]).exists():
            return []
        if path.is_file():
            return [json.loads(each) for each in path.read_bytes().split(b"\n")[:-1]]
        return [record for part in path.glob("part-*") for record in read_records(part)]

    def as_read(self):
        """What a user finds there, apart from its order and from `made_with`, which has the files' times."""
        path = self._local() / self._name
        if self._name == "markdown":
            return {file.name: file.read_text() for file in path.rglob("*.md")}
        if self._name == "out.csv":
            return list(csv.reader(path.read_text().splitlines()))
        return sorted(json.dumps(record | {"made_with": None}) for record in self.records())

    def _local(self):
        if self._bucket:
            shutil.rmtree(self._folder, ignore_errors=True)
            for key, data in self._bucket.objects.items():
                if key.startswith(f"{self._folder}/") and not key.endswith("/"):
                    Path(key).parent.mkdir(parents=True, exist_ok=True)
                    Path(key).write_bytes(data)
        return self._folder


def edit(inputs, rng):
    """Adds, changes, repairs, damages or removes an input. With six versions, an edit is often undone."""
    name = rng.choice(NAMES)
    action = rng.choice(["put", "put", "damage", "remove"]) if name in inputs.contents else "put"
    if action == "put":
        inputs.put(name, rng.randrange(6))
    elif action == "damage" or len(inputs.contents) == 1:
        inputs.damage(name)
    else:
        inputs.remove(name)


def good_answers(inputs, output):
    """The pages that have an answer about their present content."""
    answers = (inputs.answer_in(record) for record in output.records() if not record["error"])
    return {(name, page) for name, page, text in answers if text.split()[0] == inputs.contents.get(name)}


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("place", ["disk", "bucket"])
@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("kind", [Documents, Lines])
def test_the_output_ends_as_a_fresh_runs_and_no_error_replaces_an_answer(
    command, monkeypatch, request, kind, name, place, seed
):
    rng, inputs, faults = random.Random(f"{kind.__name__} {name} {place} {seed}"), kind(), Faults(monkeypatch)
    bucket = request.getfixturevalue("bucket") if place == "bucket" else None
    monkeypatch.setattr(stores, "_RECORDS_A_PART", 2)
    monkeypatch.setattr(answerer, "ENGINE_RETRY", dataclasses.replace(answerer.ENGINE_RETRY, seconds=0))

    def respond(body, settings):
        if settings.max_model_len == 100:
            raise RequestError("The prompt is too long.")
        if faults.is_failing():
            raise EngineError("The renderer was killed.")
        text = f"{inputs.content_of(body)} {body['seed']} {body['messages'][0]['content'][1]['text']}"
        return chat_completion(text[:3], "length") if settings.max_model_len == 200 else chat_completion(text)

    def run(output, *flags, writes=math.inf, failing=0.0):
        faults.writes, faults.is_failing = writes, lambda: rng.random() < failing
        with stand_in_model(respond), contextlib.suppress(KilledError):
            return command(*inputs.words, *output.flags, *flags, status=None)

    output, settings = Output("job", name, bucket), ["--seed", "0"]
    for each in NAMES[:3]:
        inputs.put(each, rng.randrange(6))
    for step in range(1, STEPS + 1):
        for _ in range(rng.randrange(3)):
            edit(inputs, rng)
        settings = ["--seed", str(step)] if rng.random() < 0.3 else settings
        flags = [
            *rng.choice([["--redo-changed"], ["--redo-changed"], ["--keep-changed"], []]),
            *rng.choice([[], [], ["--prune"], ["--retry-failed"]]),
            *rng.choice([[], [], [], ["--max-model-len", "100"], ["--max-model-len", "200"]]),
            *inputs.options(rng),
        ]
        before = good_answers(inputs, output)
        if {"--prune", "--pages"} <= set(flags):
            before = {(name, page) for name, page in before if page == 1}
        run(
            output, *settings, *flags, writes=rng.choice([math.inf, rng.randrange(12)]), failing=rng.choice([0, 0, 0.4])
        )
        assert before <= good_answers(inputs, output), f"step {step}"

        if step % 4 == 0:
            run(output, *settings, "--redo-changed", "--prune")
            status, fresh = command.status, Output(f"fresh{step}", name, None)
            run(fresh, *settings)
            assert output.as_read() == fresh.as_read() and status == command.status, f"step {step}"
            assert status == (0 if any(inputs.contents.values()) else 1)
