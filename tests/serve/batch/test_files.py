"""`vl-serve batch --files` on one engine."""

import contextlib
import dataclasses
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from benchmarks.pages import read_records
from benchmarks.service import VL_SERVE, started
from tests.serve.batch.object_store import WritableBucket
from vl_engine.config.settings import EngineSettings
from vl_engine.demo.drawings import PAGE_QUESTION, pdf_pages, write_pdf
from vl_engine.errors import EngineError, StartupError
from vl_engine.sampling_params import SamplingParams
from vl_serve.batch.adapters import check_adapters
from vl_serve.batch.answerer import Answerer, JobModel
from vl_serve.batch.part_folder import PartFolder
from vl_serve.batch.provenance import Provenance
from vl_serve.batch.sources import find_files
from vl_serve.cli import main

PAGES = pdf_pages(24, size=(112, 112))
EITHER_FORMAT = pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])


def write(name, pages):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.lower().endswith(".pdf"):
        write_pdf(Path(name), [page.drawings[0] for page in pages])
    else:
        first, *rest = (page.drawings[0].image() for page in pages)
        first.save(name, save_all=bool(rest), append_images=rest)


def texts(output="out.jsonl"):
    """By file and page, of which none may come twice."""
    records = read_records(Path(output))
    found = {(os.path.relpath(each["source"]), each["page"]): each["error"] or each["text"] for each in records}
    assert len(found) == len(records)
    return found


def answers(name, pages):
    return {(name, number): page.answer for number, page in enumerate(pages, 1)}


@pytest.fixture
def batch(engine, tmp_path, monkeypatch, capsys):
    """The command, in `tmp_path` and on the shared engine. It returns what the user reads."""

    def batch(*flags, files="in", output="out.jsonl", status=0):
        batch.requests.clear()
        assert main(["batch", "demo", "--files", files, "--prompt", PAGE_QUESTION, "-o", output, *flags]) == status
        return capsys.readouterr().err

    batch.requests, generate = [], engine.generate
    monkeypatch.setattr("vl_engine.client.engine.EngineClient", lambda _: contextlib.nullcontext(engine))
    monkeypatch.setattr(engine, "generate", lambda request: batch.requests.append(request) or generate(request))
    monkeypatch.chdir(tmp_path)
    return batch


@EITHER_FORMAT
def test_every_page_and_image_below_a_folder_gets_a_record_and_a_bad_file_an_error(batch, output):
    files = {"in/a [1].PDF": PAGES[:3], "in/sub/b.tiff": PAGES[3:5], "in/sub/deep/图.png": PAGES[5:6]}
    for name, pages in files.items():
        write(name, pages)
    Path("in/broken.pdf").write_bytes(b"%PDF-1.7\n")
    Path("in/cut.png").write_bytes(Path("in/sub/deep/图.png").read_bytes()[:-150])
    Path("in/gone.pdf").symlink_to("nowhere")
    Path("in/sub/back").symlink_to("..")
    Path("in/._a.pdf").write_text("what macOS leaves beside a file")
    Path("in/notes.txt").write_text("notes")

    told = batch(output=output)
    found = texts(output)
    assert found.pop(("in/broken.pdf", None)).startswith("The file ")
    assert found.pop(("in/cut.png", 1)) == "The file is truncated or damaged, and cannot be decoded."
    assert found.pop(("in/gone.pdf", None)) == "The file cannot be read: No such file or directory."
    assert found == {key: text for name, pages in files.items() for key, text in answers(name, pages).items()}
    assert "9/9" in told and "6 pages of 6 files answered, with 3 errors" in told
    assert "not 1 file with another suffix" in told and "notes.txt" in told

    write("in/broken.pdf", PAGES[6:8])
    assert "with 3 errors" in batch(files=os.path.abspath("in/"), output=output) and not batch.requests
    assert "8 pages of 6 files answered, with 2 errors" in batch("--retry-failed", output=output)
    assert answers("in/broken.pdf", PAGES[6:8]).items() <= texts(output).items() and len(texts(output)) == 10


@EITHER_FORMAT
def test_changed_files_and_options_are_named_and_redone_on_request(batch, output):
    write("in/a.pdf", PAGES[:3])
    write("in/b.png", PAGES[3:4])
    batch(output=output)
    shutil.copy("in/a.pdf", "copy")
    Path("copy").replace("in/a.pdf")
    assert "Out of date" not in batch("--max-tokens", "99", output=output)
    told = batch("--prompt", "What is this?", "--dpi", "72", output=output)
    assert "Out of date: 4 earlier answers" in told and "prompt changed" in told and '{"dpi": 72' in told

    write("in/a.pdf", PAGES[4:6])
    assert "a.pdf changed. To answer again, add --redo-changed" in batch(output=output) and not batch.requests
    batch("--redo-changed", output=output)
    assert len(batch.requests) == 2
    assert texts(output) == answers("in/a.pdf", PAGES[4:6]) | answers("in/b.png", PAGES[3:4])
    assert "Out of date" not in batch(output=output)


def test_more_pages_and_more_tokens_add_only_what_is_new(batch):
    write("in/a.pdf", PAGES[:4])
    write("in/b.png", PAGES[:1])
    assert "cut 2 answers short" in batch("--pages", "2,4-9", "--max-tokens", "2")
    assert "has 1 page(s), and none of the pages 2,4-9" in texts()["in/b.png", None]
    batch()
    assert len(batch.requests) == 3
    batch("--redo-changed")
    assert len(batch.requests) == 2 and texts() == answers("in/a.pdf", PAGES[:4]) | answers("in/b.png", PAGES[:1])


def test_a_kill_in_a_write_or_in_a_redo_leaves_every_page_once(batch):
    write("in/a.pdf", PAGES[:4])
    batch()
    whole = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(whole.splitlines(keepends=True)[0] + whole[:-30])
    batch()
    assert len(batch.requests) == 1 and texts() == answers("in/a.pdf", PAGES[:4])


def test_a_killed_job_resumes_with_every_page_once(batch):
    write("in/a.pdf", pages := PAGES * 3)
    output = Path("out.parquet").resolve()
    flags = ["--files", str(Path("in").resolve()), "--prompt", PAGE_QUESTION, "-o", str(output), "--max-num-seqs", "1"]
    with started([*VL_SERVE, "batch", "demo", *flags, "--kv-cache-memory-bytes", "64MiB"]) as job:
        job.wait_for(lambda: list(output.glob("part-*")))
        assert "Another job is writing" in batch(output="out.parquet", status=1)
        job.process.kill()
        job.process.wait()
    (output / ".part.new").write_bytes(b"PAR1, and then the kill")
    written = pq.read_table(output).num_rows
    batch(output="out.parquet")
    assert 0 < len(batch.requests) == len(pages) - written and texts("out.parquet") == answers("in/a.pdf", pages)


def test_answers_follow_a_schema_however_it_was_saved(batch):
    write("in/a.png", PAGES[:1])
    schema = {"type": "object", "properties": {"bbox_2d": {"const": [0, 28, 56, 112]}}, "required": ["bbox_2d"]}
    schema["additionalProperties"] = False
    Path("schema.json").write_text(json.dumps(schema))
    batch("--schema", "schema.json", "--max-tokens", "99")
    [record] = read_records(Path("out.jsonl"))
    assert json.loads(record["text"]) == {"bbox_2d": [0, 28, 56, 112]}
    assert record["regions"] == [{"kind": "box", "label": None, "coordinates": [0, 28, 56, 112]}]
    wrapped = {"type": "json_schema", "json_schema": {"name": "box", "schema": schema}}
    for encoding in ("utf-8-sig", "utf-16"):
        Path("schema.json").write_text(json.dumps(wrapped, indent=2).replace("\n", "\r\n"), encoding)
        assert "Out of date" not in batch("--schema", "schema.json")


def test_a_file_without_the_wanted_pages_is_opened_again_with_the_other_failures(batch):
    write("in/a.pdf", PAGES[:1])
    assert "none of the pages 3" in batch("--pages", "3")
    write("in/a.pdf", PAGES[:3])
    batch("--pages", "3", "--retry-failed")
    assert texts() == {("in/a.pdf", 3): PAGES[2].answer}


def test_a_loop_is_found_before_a_short_context_ends(batch, engine, monkeypatch):
    monkeypatch.setattr(engine, "info", dataclasses.replace(engine.info, max_model_len=4096))
    write("in/a.png", PAGES[:1])
    batch()
    [request] = batch.requests
    assert request.params.repetition_detection.min_loop_tokens == 1024


def test_a_looping_page_is_tried_once_more_with_sampling(batch):
    write("in/a.png", PAGES[:1])
    batch("--max-tokens", "1000")
    [request] = batch.requests
    assert (
        request.params.repetition_detection.min_loop_tokens == 500 and not read_records(Path("out.jsonl"))[0]["retried"]
    )

    Path("loop.json").write_text(json.dumps({"const": "circle " * 50}))
    told = batch("--schema", "loop.json", "--repetition-detection", "max_pattern_size=16,min_count=4", output="2.jsonl")
    first, second = batch.requests
    assert (second.params.temperature, second.params.top_k) == (0.8, 0) and first.choices != second.choices
    [record] = read_records(Path("2.jsonl"))
    assert (record["finish_reason"], record["retried"]) == ("repetition", True) and "circle circle" in record["text"]
    assert "1 answer fell into a loop twice" in told


def test_a_job_answers_with_its_adapter_and_sees_it_change(batch, engine):
    hidden = engine.checkpoint.raw_config["hidden_size"]

    def save(name, scale):
        Path(name).mkdir(exist_ok=True)
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
        Path(name, "adapter_config.json").write_text(json.dumps(config))
        module, rng = "base_model.model.model.language_model.layers.0.self_attn.q_proj", np.random.default_rng(0)
        shapes = {"A": (4, hidden), "B": (hidden, 4)}
        tensors = {f"{module}.lora_{side}.weight": scale * rng.standard_normal(shapes[side], "f") for side in shapes}
        save_file(tensors, f"{name}/adapter_model.safetensors")

    write("in/a.pdf", PAGES[:3])
    save("idle", 0)
    save("noisy", 3)
    flags = ("--max-tokens", "24", "--lora-modules", "idle=idle", "noisy=noisy")
    assert "Choose one with --lora" in batch(*flags, status=1)
    batch(*flags, "--lora", "noisy")
    assert texts() != answers("in/a.pdf", PAGES[:3]) and batch.requests[0].prompt.adapter.name == "noisy"
    assert "since adapter changed" in batch()
    settings = EngineSettings(model="demo", lora_modules={"noisy": "noisy"})
    model = JobModel(settings, SamplingParams(), check_adapters(settings))
    before = Provenance(settings, adapters=model.adapters).record({"body": {"model": "noisy"}})  # of a line
    save("noisy", 0)
    batch(*flags, "--lora", "noisy", "--redo-changed")
    assert texts() == answers("in/a.pdf", PAGES[:3])
    now = Provenance(settings, adapters=check_adapters(settings))
    assert now.differences(before, cut_short=False).settings == ("the adapter noisy changed",)
    with pytest.raises(StartupError, match="has changed since the job began"):  # for an engine that starts again
        Answerer(engine, model)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--files", "elsewhere"], "elsewhere holds or matches no file"),
        (["--schema", "in/a.png"], "in/a.png is not valid JSON"),
        (["--schema", "bad.json"], "schema"),
        (["--prompt", "red " * 50_000], "maximum context length"),
        (["--lora-modules", "a=in"], "The adapter 'a'"),
        (["-o", "out.csv"], "must end in .jsonl or .parquet"),
        (["-o", "bad.json"], "holds something other than the records of a job on files"),
        (["-o", "in"], "holds a.png, which is not a part"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_the_model_loads(batch, monkeypatch, flags, cause):
    monkeypatch.delattr("vl_engine.client.engine.EngineClient")
    write("in/a.png", PAGES[:1])
    Path("bad.json").write_text('{"type": "text"}')
    assert cause in batch(*flags, status=1)
    assert sorted(os.listdir()) == ["bad.json", "in"] and Path("bad.json").read_text() == '{"type": "text"}'


def test_a_failure_that_is_not_the_pages_fault_is_tried_again(batch, engine, monkeypatch):
    write("in/a.png", PAGES[:1])
    generate, failures = engine.generate, [EngineError("The renderer was killed.")]

    async def failing():
        raise failures.pop()
        yield

    monkeypatch.setattr(engine, "generate", lambda request: failing() if failures else generate(request))
    batch()
    assert not failures and texts() == answers("in/a.png", PAGES[:1])


def test_a_name_that_is_not_utf_8_is_read_and_resumed(batch):
    write("in/a.png", PAGES[:1])
    os.rename("in/a.png", b"in/caf\xe9.png")
    batch(output="out.parquet")
    batch(output="out.parquet")
    assert not batch.requests and texts("out.parquet") == answers("in/caf\\xe9.png", PAGES[:1])


@pytest.fixture
def bucket(monkeypatch):
    with WritableBucket({}) as bucket:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("vl_serve.batch.sources._FILESYSTEMS", {})
        yield bucket


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("in", "a.pdf b.png s/c.PDF s/t/d.pdf"),
        ("in/*.pdf", "a.pdf"),
        ("in/**/*.pdf", "a.pdf s/c.PDF s/t/d.pdf"),
        ("in/?", "s/c.PDF s/t/d.pdf"),
        ("in/**", "a.pdf b.png s/c.PDF s/t/d.pdf"),
        ("in/*/", "s/c.PDF s/t/d.pdf"),
        ("in/*/t/*", "s/t/d.pdf"),
        ("in/e [1].bin", "e [1].bin"),
    ],
)
def test_a_pattern_means_the_same_on_disk_and_in_object_storage(bucket, tmp_path, pattern, names):
    for name in ("in/a.pdf", "in/b.png", "in/s/c.PDF", "in/s/t/d.pdf", "in/e [1].bin", "in/.f.pdf", "inn/g.pdf"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bucket.objects.setdefault(name, b"content"))
    (tmp_path / "in/s/back").symlink_to("..")
    for root in (tmp_path, "s3://data"):
        found = find_files([f"{root}/{pattern}"]).files
        assert " ".join(source.removeprefix(f"{root}/in/") for source in found) == names


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("**/2025/*.pdf", "other/2025/b.pdf years/2025/a.pdf"),
        ("*/2025/*.pdf", "other/2025/b.pdf years/2025/a.pdf"),
        ("*/*/*.pdf", "other/2025/b.pdf years/2025/a.pdf"),
        ("**/*.pdf", "latest/a.pdf other/2025/b.pdf"),
        ("**/*t*/**/*.pdf", "latest/a.pdf other/2025/b.pdf"),
    ],
)
def test_a_link_to_a_folder_neither_hides_nor_repeats_its_files(tmp_path, pattern, names):
    for name in ("years/2025/a.pdf", "other/2025/b.pdf"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "latest").symlink_to("years/2025")
    found = find_files([f"{tmp_path}/{pattern}"]).files
    assert " ".join(source.removeprefix(f"{tmp_path}/") for source in found) == names


@EITHER_FORMAT
def test_a_job_reads_writes_and_resumes_in_object_storage(batch, bucket, output):
    write("a.pdf", PAGES[:3])
    bucket.objects |= {"in/a é.pdf": Path("a.pdf").read_bytes(), "in/s/b.pdf": b"not yet"}
    job = {"files": "s3://data/in", "output": f"s3://data/{output}"}
    assert "3 pages of 2 files answered, with 1 error" in batch(**job)
    bucket.objects["in/s/b.pdf"] = bucket.objects["in/a é.pdf"]
    batch("--retry-failed", **job)
    assert len(batch.requests) == 3

    Path(output).mkdir()
    for key in [key for key in bucket.objects if key.startswith(f"{output}/part-")]:
        Path(key).write_bytes(bucket.objects[key])
    found = sorted((each["source"], each["page"], each["text"]) for each in read_records(Path(output)))
    names = ("s3://data/in/a é.pdf", "s3://data/in/s/b.pdf")
    assert found == [(*key, text) for name in names for key, text in answers(name, PAGES[:3]).items()]


@pytest.mark.parametrize("secret", ["sesame", "se/same+", "se%2Fsame%2B"])
def test_credentials_in_a_uri_are_used_and_reach_no_record_or_message(batch, bucket, secret):
    write("a.pdf", PAGES[:1])
    bucket.objects |= {"in/a.pdf": Path("a.pdf").read_bytes(), "in/b.pdf": b"broken", "in/notes.txt": b""}
    root = f"s3://reader:{secret}@data"
    told = batch(files=f"{root}/in", output=f"{root}/out.jsonl") + batch(files=f"{root}/none", status=1)
    records = b"".join(data for key, data in bucket.objects.items() if key.startswith("out.jsonl/part-")).decode()
    assert {json.loads(line)["source"] for line in records.splitlines()} == {"s3://data/in/a.pdf", "s3://data/in/b.pdf"}
    assert "same" not in told + records and "reader" not in told + records
    assert all("Credential=reader/" in request.headers["Authorization"] for request in bucket.requests)


def test_a_job_resumes_from_records_that_hold_credentials_after_those_have_changed(batch, bucket):
    write("a.pdf", PAGES[:1])
    bucket.objects["a.pdf"] = Path("a.pdf").read_bytes()
    batch(files="s3://data/a.pdf")
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace("s3://", "s3://old:sesame@"))
    assert "sesame" not in batch(files="s3://new:other@data/a.pdf")
    assert not batch.requests


def test_a_parquet_file_of_someone_elses_is_left_alone(tmp_path):
    (tmp_path / "out.parquet").write_bytes(b"PAR1")
    with pytest.raises(StartupError, match="is a file"):
        PartFolder(str(tmp_path / "out.parquet"), ".parquet")


def test_the_flags_of_a_job_on_files_are_refused_beside_a_file_of_requests(capsys):
    assert main(["batch", "demo", "-i", "in.jsonl", "-o", "out.jsonl", "--max-tokens", "5"]) == 1
    assert "--max-tokens goes with --files" in capsys.readouterr().err
