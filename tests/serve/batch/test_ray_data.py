"""The job on Ray Data, and the stage for users' own pipelines."""

import asyncio
import contextlib
import io
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

from benchmarks.pages import engine_workers, job_command, read_records, survivors, written
from benchmarks.service import VL_SERVE, started
from tests.serve.batch.jobs import LINES, line, text
from tests.serve.servers import COMPLETIONS
from vl_engine import SamplingParams, StartupError
from vl_engine.config.settings import EngineSettings
from vl_engine.demo.drawings import PAGE_QUESTION, pdf_pages, write_pdf
from vl_engine.inputs.media.loader import MediaLoader
from vl_serve.batch.answerer import JobModel
from vl_serve.batch.question import Question
from vl_serve.batch.stages import EngineStage, render_pages, split_files
from vl_serve.settings import Settings

PAGES = pdf_pages(96, size=(112, 112))
SETTINGS = EngineSettings(model="demo")
QUESTION = Question(SETTINGS, SamplingParams(temperature=0), PAGE_QUESTION)
WATCHED = Path(__file__).parents[1] / "local/watched"


def write(path, pages):
    write_pdf(path, [page.drawings[0] for page in pages])
    return path


@pytest.mark.slow
def test_two_engines_on_loopback_survive_a_lost_worker_with_every_page_once(tmp_path):
    output, contacts = tmp_path / "out.jsonl", tmp_path / "contacts"
    write(tmp_path / "shapes.pdf", PAGES)
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.7")
    contacts.touch()
    command = job_command(tmp_path / "*.pdf", output, "--data-parallel-size", "2", "--max-num-seqs", "1")
    paths = os.pathsep.join([str(WATCHED), os.environ.get("PYTHONPATH", "")])
    with started(command, {"PYTHONPATH": paths, "CONTACTS_FILE": str(contacts)}) as job:
        job.wait_for(lambda: written(output) >= 5)
        workers, processes = engine_workers(job), job.processes()
        workers[0].kill()
        assert len(workers) == 2 and written(output) < len(PAGES)
        listening = set()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                ports = process.net_connections()
                listening |= {
                    port.laddr.ip for port in ports if port.status == "LISTEN" and port.type == socket.SOCK_STREAM
                }
        assert job.process.wait(300) == 0, job.output()
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert all(host.startswith(("127.", "::1", "localhost", "None")) for host in contacts.read_text().split())
    assert not any(process.is_running() for process in processes)
    found = sorted((each["page"] or 0, each["text"]) for each in read_records(output))
    assert found == [(0, None), *enumerate((page.answer for page in PAGES), 1)]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--ray"]], ids=["one engine", "on Ray"])
def test_a_killed_job_of_lines_leaves_no_file_and_no_process_and_resumes(command, tmp_path, flags):
    padding = {"model": "spanish", "max_tokens": 24, "ignore_eos": True, "echo": True}
    Path("in.jsonl").write_text("\n".join(line(f"{n}", COMPLETIONS, prompt=f"<{n}>", **padding) for n in range(60)))
    output = tmp_path / "out.jsonl"
    words = ["demo", "-i", str(tmp_path / "in.jsonl"), "-o", str(output), "--lora-modules", "spanish=demo/spanish"]
    small = ["--max-num-seqs", "1", "--kv-cache-memory-bytes", "64MiB"]
    with (
        tempfile.TemporaryDirectory() as temporary,  # a short path, for Ray's sockets
        started([*VL_SERVE, "batch", *words, *small, *flags], {"TMPDIR": temporary}) as job,
    ):
        job.wait_for(lambda: written(output))
        processes = job.processes()
        assert list(Path(temporary).rglob("*.safetensors"))
        job.process.kill()
        job.process.wait()
        assert survivors(processes, 30) == [] and not list(Path(temporary).glob("vl-*"))
        assert not list(Path(temporary).rglob("*.safetensors"))
    assert "60 lines answered" in command(*words) and 0 < len(command.requests) < 60
    assert sorted(text(each).partition(">")[0] for each in read_records(output)) == sorted(f"<{n}" for n in range(60))


def test_an_address_without_a_node_on_this_machine_is_refused_at_once(command, monkeypatch):
    monkeypatch.setattr(psutil, "process_iter", lambda _: [])
    monkeypatch.setattr("ray.init", lambda _: pytest.fail("Ray would wait for a minute."))
    Path("in.jsonl").write_text(line("a"))
    assert "a node of that cluster" in command(*LINES, "-o", "out.jsonl", "--ray-address", "127.0.0.1:6379", status=1)


@pytest.mark.slow
def test_a_render_that_always_crashes_its_worker_ends_the_job(tmp_path):
    script = f"""
import os, sys
from vl_serve.cli import batch, main

def crash(table, **options):
    with open({str(tmp_path / "crashes")!r}, "a") as file:
        file.write("x")
    os._exit(1)

class CrashingCluster(batch.contextlib.ExitStack):
    def __init__(self, *arguments, own_cluster=batch._own_cluster):
        super().__init__()
        self.enter_context(own_cluster(*arguments))
        from vl_serve.batch import pipeline
        pipeline.render_pages, pipeline._RESTARTS = crash, 1

batch._own_cluster = CrashingCluster
sys.exit(main(sys.argv[1:]))
"""
    words = job_command(write(tmp_path / "a.pdf", PAGES[:1]), tmp_path / "out.jsonl", "--ray")[len(VL_SERVE) :]
    with started([sys.executable, "-c", script, *words]) as job:
        assert job.process.wait(240) == 1 and "The job failed on Ray" in job.output(), job.output()
    assert (tmp_path / "crashes").read_text() == "xx"


@pytest.mark.slow
def test_a_pipeline_keeps_its_columns_and_gets_a_row_for_each_page(tmp_path):
    from vl_serve.batch import Processor

    paths = [str(write(tmp_path / "a.pdf", PAGES[:3])), str(tmp_path / "missing.pdf")]
    # In a process of its own: Ray forks as it starts, which hangs once a thread has decoded a video with PyAV.
    script = f"""
import pathlib, pickle
import pyarrow as pa
from vl_serve.local.cluster import local_cluster

with local_cluster(num_cpus=2):
    import ray.data
    from vl_serve.batch import Processor

    process = Processor("demo", lambda row: row["ask"], pages="2-", kv_cache_memory_bytes="64MiB")
    dataset = process(ray.data.from_arrow(pa.table({{"path": {paths!r}, "ask": [{PAGE_QUESTION!r}] * 2}})))
    dataset.explain()
    pathlib.Path("rows").write_bytes(pickle.dumps(dataset.take_all()))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = pickle.loads((tmp_path / "rows").read_bytes())
    # Splitting, rendering and answering stay apart, so that each spreads over the cluster.
    operators = run.stdout.partition("Physical Plan (Optimized)")[2].splitlines()
    assert [line.count("MapBatches") for line in operators if "MapBatches" in line] == [1, 1, 1]
    assert sorted((row["path"], row["page"], row["text"], row["error"]) for row in rows) == [
        (paths[0], 2, PAGES[1].answer, None),
        (paths[0], 3, PAGES[2].answer, None),
        (paths[1], None, None, "The file cannot be read: No such file or directory."),
    ]
    with pytest.raises(StartupError, match="one answer"):
        Processor("demo", "Hi", sampling_params=SamplingParams(n=2))


@pytest.fixture
def stage(engine, monkeypatch):
    """Makes the engine's stage, without Ray and on the shared engine."""
    monkeypatch.setattr("vl_serve.batch.stages.EngineClient", lambda _: contextlib.nullcontext(engine))
    monkeypatch.setattr("vl_serve.batch.stages.temporary_files_in_scratch", contextlib.nullcontext)
    model = JobModel(Settings.from_mapping({"model": "demo"}), {})
    return lambda column=None: EngineStage(model, QUESTION, None, column)


def rendered(engine, table, column):
    options = MediaLoader(SETTINGS, engine.checkpoint, trusted=True).defaults.image
    return list(render_pages(split_files(table, column, QUESTION), column, QUESTION, options, 2))


def test_a_row_may_hold_a_files_bytes_or_its_pixels(engine, stage, tmp_path):
    from ray.data.extensions import ArrowTensorArray

    image = PAGES[3].drawings[0].image()
    image.save(png := io.BytesIO(), "PNG")
    for files, expected in [
        ([write(tmp_path / "a.pdf", PAGES[:3]).read_bytes(), png.getvalue(), None], [*PAGES[:4], None]),
        ([{"bytes": png.getvalue(), "path": "a.png"}], PAGES[3:4]),
        (ArrowTensorArray.from_numpy(np.asarray(image)[None]), PAGES[3:4]),
    ]:
        batches = rendered(engine, pa.table({"bytes": files, "path": ["unread"] * len(files)}), None)
        table = asyncio.run(stage()(pa.concat_tables(batches)))
        assert table["text"].to_pylist() == [page and page.answer for page in expected]
        assert table.column_names[:2] == ["path", "page"] and max(map(len, batches)) <= 2


def test_a_row_may_hold_messages(stage):
    table = pa.table({"messages": [PAGES[0].messages(), []]})
    good, bad = asyncio.run(stage("messages")(table)).to_pylist()
    assert good["text"] == PAGES[0].answer and "messages must hold from 1" in bad["error"]
    with pytest.raises(ValueError, match="has a column 'text'"):
        asyncio.run(stage("messages")(table.append_column("text", [["a", "b"]])))


def test_a_file_that_changes_between_its_stages_gives_errors_and_no_other_files_pages(engine, stage, tmp_path):
    table = split_files(pa.table({"path": [str(write(tmp_path / "a.pdf", PAGES[:2]))]}), "path", QUESTION)
    write(tmp_path / "a.pdf", PAGES[2:4])
    options = MediaLoader(SETTINGS, engine.checkpoint, trusted=True).defaults.image
    [batch] = render_pages(table, "path", QUESTION, options, 2)
    answered = asyncio.run(stage()(batch))
    assert answered["error"].to_pylist() == ["The file changed while it was read."] * 2
