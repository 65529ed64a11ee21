"""`vl-serve batch --files` on one engine."""

import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from benchmarks.pages import read_records
from benchmarks.service import VL_SERVE, started
from tests.serve.batch.jobs import PAGES, answers, texts, write
from vl_engine.config.settings import EngineSettings
from vl_engine.demo.drawings import PAGE_QUESTION
from vl_engine.errors import EngineError, StartupError
from vl_engine.lora.listed import check_adapters
from vl_serve.batch.answerer import ENGINE_RETRY, JobModel
from vl_serve.batch.listing import find_files
from vl_serve.batch.provenance import Provenance
from vl_serve.cli import main
from vl_serve.settings import Settings

EITHER_FORMAT = pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])


@pytest.fixture
def batch(command):
    def batch(*flags, files="in", output="out.jsonl", status=0):
        told = command("demo", "--files", files, "--prompt", PAGE_QUESTION, "-o", output, *flags, status=status)
        batch.requests, batch.loads = command.requests, command.loads
        return told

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
    assert "9/9" in told and "6 pages answered, with 3 errors" in told
    assert "not 1 file with another suffix" in told and "notes.txt" in told

    assert "with 3 errors" in batch(files=os.path.abspath("in/"), output=output) and not batch.loads
    write("in/broken.pdf", PAGES[6:8])
    assert "8 pages answered, with 2 errors" in batch(output=output)
    assert answers("in/broken.pdf", PAGES[6:8]).items() <= texts(output).items() and len(texts(output)) == 10


@EITHER_FORMAT
def test_a_changed_file_is_read_again_and_has_only_its_new_pages(batch, output):
    write("in/a.pdf", PAGES[:2])
    write("in/b.png", PAGES[3:4])
    batch(output=output)
    shutil.copy("in/a.pdf", "copy")
    Path("copy").replace("in/a.pdf")
    batch("--max-tokens", "99", output=output)
    assert not batch.loads
    for pages in PAGES[4:7], PAGES[8:9]:
        write("in/a.pdf", pages)
        batch(output=output)
        assert len(batch.requests) == len(pages)
        assert texts(output) == answers("in/a.pdf", pages) | answers("in/b.png", PAGES[3:4])


def test_other_settings_stop_the_job_until_the_user_chooses(batch):
    write("in/a.pdf", PAGES[:3])
    batch()
    before = Path("out.jsonl").read_bytes()
    write("in/b.png", PAGES[3:4])
    other = ("--prompt", "What is this?", "--dpi", "72")
    told = batch(*other, status=1)
    assert "Out of date: 3 earlier answers" in told and "prompt changed" in told and '{"dpi": 72' in told
    assert not batch.loads and Path("out.jsonl").read_bytes() == before
    assert "Out of date: 3" in batch(*other, "--keep-changed") and len(batch.requests) == 1
    assert "Out of date: 1 earlier answer" in batch(status=1)
    batch("--redo-changed")
    assert len(batch.requests) == 1 and texts() == answers("in/a.pdf", PAGES[:3]) | answers("in/b.png", PAGES[3:4])


def test_other_settings_stop_a_job_on_other_files_too(batch):
    write("in/a.png", PAGES[:1])
    write("next/b.png", PAGES[1:2])
    batch("--seed", "1")
    told = batch(files="next", status=1)
    assert "Out of date: 1 earlier answer" in told and "--prune" in told and not batch.loads
    batch("--keep-changed", files="next")
    assert len(texts()) == 2
    assert "Out of date" not in batch("--prune", files="next") and texts() == answers("next/b.png", PAGES[1:2])


@pytest.mark.parametrize("mistake", [("--max-tokens", "1"), ("--max-document-pages", "1")])
def test_an_error_does_not_replace_an_answer(batch, mistake):
    write("in/a.pdf", PAGES[:2])
    batch()
    before = Path("out.jsonl").read_bytes()
    assert "Any earlier answer was kept" in batch("--seed", "1", "--redo-changed", *mistake, status=1)
    assert Path("out.jsonl").read_bytes() == before


def test_records_that_the_job_does_not_name_stay_until_they_are_pruned(batch):
    write("in/a.pdf", PAGES[:2])
    write("in/b.png", PAGES[2:3])
    batch()
    os.remove("in/b.png")
    assert "records of 1 file that this job does not name" in batch("--pages", "1") and len(texts()) == 3
    batch("--pages", "1", "--prune")
    assert texts() == answers("in/a.pdf", PAGES[:1]) and not batch.loads


def test_more_pages_and_more_tokens_add_only_what_is_new(batch):
    write("in/a.pdf", PAGES[:4])
    write("in/b.png", PAGES[:1])
    assert "0 pages answered, with 3 errors" in batch("--pages", "2,4-9", "--max-tokens", "2", status=1)
    assert "has 1 page(s), and none of the pages 2,4-9" in texts()["in/b.png", None]
    [cut] = (record for record in read_records(Path("out.jsonl")) if record["page"] == 2)
    assert "length limit" in cut["error"] and cut["text"] and PAGES[1].answer.startswith(cut["text"])
    batch("--pages", "1-3")
    assert len(batch.requests) == 4
    batch()
    assert len(batch.requests) == 1 and texts() == answers("in/a.pdf", PAGES[:4]) | answers("in/b.png", PAGES[:1])


def test_a_kill_in_a_write_or_in_a_redo_leaves_every_page_once(batch):
    write("in/a.pdf", PAGES[:4])
    batch()
    whole = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(whole.splitlines(keepends=True)[0] + whole[:-30])
    batch()
    assert len(batch.requests) == 1 and texts() == answers("in/a.pdf", PAGES[:4])


@pytest.mark.slow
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


def test_a_file_without_the_wanted_pages_is_opened_again_when_it_has_grown(batch):
    write("in/a.pdf", PAGES[:1])
    assert "none of the pages 3" in batch("--pages", "3", status=1)
    write("in/a.pdf", PAGES[:3])
    batch("--pages", "3")
    assert texts() == {("in/a.pdf", 3): PAGES[2].answer}


def test_no_answer_is_cut_early_unless_the_user_asks(batch):
    write("in/a.png", PAGES[:1])
    Path("rows.json").write_text(json.dumps({"const": (rows := ["circle"] * 70)}))
    batch("--schema", "rows.json")
    [record], [request] = read_records(Path("out.jsonl")), batch.requests
    assert json.loads(record["text"]) == rows and not request.params.repetition_detection

    rule = ("--repetition-detection", "max_pattern_size=16,min_count=4")
    assert "fell into a loop" in batch("--schema", "rows.json", *rule, output="2.jsonl", status=1)
    first, second = batch.requests
    assert (second.params.temperature, second.params.top_k) == (0.8, 0) and first.choices != second.choices
    [record] = read_records(Path("2.jsonl"))
    assert record["finish_reason"] == "repetition" and record["error"] and "circle" in record["text"]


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
    batch(*flags, "--lora", "noisy", status=None)
    assert texts() != answers("in/a.pdf", PAGES[:3]) and batch.requests[0].prompt.adapter.name == "noisy"
    assert "since adapter changed" in batch(status=1)
    settings = EngineSettings(model="demo", lora_modules={"noisy": "noisy"})
    model = JobModel(
        dataclasses.replace(Settings.from_mapping({"model": "demo"}), engine=settings), check_adapters(settings)
    )
    before = Provenance(settings, {}, model.adapters).of_line({"body": {"model": "noisy"}})  # of a line
    save("noisy", 0)
    batch(*flags, "--lora", "noisy", "--redo-changed")
    assert texts() == answers("in/a.pdf", PAGES[:3])
    now = Provenance(settings, {}, check_adapters(settings))
    assert now.differences(before, with_limits=False) == ["the adapter noisy changed"]
    with pytest.raises(StartupError, match="has changed since the job began"):  # for an engine that starts again
        model.answerer(engine)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--files", "elsewhere"], "elsewhere holds or matches no file"),
        (["--schema", "in/a.png"], "in/a.png is not valid JSON"),
        (["--schema", "bad.json"], "schema"),
        (["--prompt", "red " * 50_000], "maximum context length"),
        (["--lora-modules", "a=in"], "The adapter 'a'"),
        (["-o", "out.xlsx"], "must end in .jsonl, .parquet or .csv"),
        (["-o", "bad.json"], "holds something other than this kind of job's records"),
        (["-o", "in"], "records ('a.png')"),
        (["-o", "bad.json", "--output-format", "markdown"], "is a file"),
        (["--ray-address", "ray://127.0.0.1:10001", "-o", "in/.out.jsonl"], "ray job submit"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_the_model_loads(batch, monkeypatch, flags, cause):
    write("in/a.png", PAGES[:1])
    Path("bad.json").write_text('{"type": "text"}')
    assert cause in batch(*flags, status=1) and not batch.loads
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

    monkeypatch.setattr("vl_serve.batch.answerer.ENGINE_RETRY", dataclasses.replace(ENGINE_RETRY, seconds=0))
    write("in/b.png", PAGES[1:2])
    failures.append(EngineError("The renderer was killed."))
    assert "Run the command again" in batch(status=1) and texts()["in/b.png", 1] == "The renderer was killed."
    batch()
    assert texts()["in/b.png", 1] == PAGES[1].answer


def test_a_name_that_is_not_utf_8_is_read_and_resumed(batch):
    write("in/a.png", PAGES[:1])
    os.rename("in/a.png", b"in/caf\xe9.png")
    batch(output="out.parquet")
    batch(output="out.parquet")
    assert not batch.requests and texts("out.parquet") == answers("in/caf\\xe9.png", PAGES[:1])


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
        found = find_files([f"{root}/{pattern}"])[0]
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
    found = find_files([f"{tmp_path}/{pattern}"])[0]
    assert " ".join(source.removeprefix(f"{tmp_path}/") for source in found) == names


@EITHER_FORMAT
def test_a_job_reads_writes_and_resumes_in_object_storage(batch, bucket, output):
    write("a.pdf", PAGES[:3])
    bucket.objects |= {"in/a é.pdf": Path("a.pdf").read_bytes(), "in/s/b.pdf": b"not yet"}
    job = {"files": "s3://data/in", "output": f"s3://data/{output}"}
    assert "3 pages answered, with 1 error" in batch(**job)
    bucket.objects["in/s/b.pdf"] = bucket.objects["in/a é.pdf"]
    batch(**job)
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


def test_a_parquet_file_of_someone_elses_is_left_alone(batch):
    write("in/a.png", PAGES[:1])
    Path("out.parquet").write_bytes(b"PAR1")
    assert "is a file" in batch(output="out.parquet", status=1)


def test_a_whole_document_gets_one_answer_or_is_told_what_would_fit(batch, engine, monkeypatch):
    write("in/a.pdf", PAGES[:3])
    write("in/long.pdf", PAGES)
    monkeypatch.setattr(engine, "info", dataclasses.replace(engine.info, max_model_len=256))
    flags = ("--per-document", "--schema", "any.json", "--dpi", "72")
    Path("any.json").write_text('{"const": 1}')
    assert "1 document answered, with 1 error" in batch(*flags, "--pages", "2-")
    assert [media.page for media in batch.requests[0].prompt.media] == [2, 3] and texts()["in/a.pdf", None] == "1"
    fitting = re.search(r"with --pages that choose (\d+) of these 23", texts()["in/long.pdf", None])[1]
    assert 'pages was "2-"' in batch(*flags, "--pages", f"1-{fitting}", status=1)
    assert "2 documents answered" in batch(*flags, "--pages", f"1-{fitting}", "--redo-changed")
    assert "with and without --per-document" in batch("--redo-changed", status=1)


def test_the_flags_of_a_job_on_files_are_refused_beside_a_file_of_requests(capsys):
    assert main(["batch", "demo", "-i", "in.jsonl", "-o", "out.jsonl", "--max-tokens", "5"]) == 1
    assert "--max-tokens goes with --files" in capsys.readouterr().err
