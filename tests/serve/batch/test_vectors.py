"""Jobs with an embedding model."""

import asyncio
import contextlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.pages import read_records
from testbed.standins import picture
from testbed.standins.pooling import PoolingOracle
from tests.serve.batch.jobs import FILES, PAGES, line, write
from tests.serve.servers import serving, start_engine
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.sampling_params import SamplingParams
from vl_serve.batch import stages
from vl_serve.batch.answerer import JobModel
from vl_serve.batch.question import Question
from vl_serve.fleet.backend import LocalBackend
from vl_serve.settings import Settings


@pytest.fixture(scope="module")
def engine(embedding_checkpoint):
    with start_engine(embedding_checkpoint) as engine:
        yield engine


@pytest.fixture(scope="module")
def oracle(embedding_checkpoint):
    return PoolingOracle(embedding_checkpoint)


def vectors(output):
    records = read_records(Path(output))
    return {(Path(each["source"]).name, each["page"]): each["embedding"] for each in records}


def assert_close(ours, expected):
    assert np.shape(ours) == np.shape(expected) and np.abs(np.subtract(ours, expected)).max() < 1e-4


def test_each_page_gets_transformers_vector_in_parquet(command, embedding_checkpoint, oracle):
    images = [picture(seed, 128, 96) for seed in range(3)]
    Path("in").mkdir()
    images[0].save("in/a.tiff", save_all=True, append_images=images[1:])
    Path("in/b.pdf").write_text("no PDF")
    job = (str(embedding_checkpoint), "--files", "in", "-o", "out.parquet")
    assert "3 pages answered, with 1 error" in command(*job)
    assert pq.read_table("out.parquet")["embedding"].type == pa.list_(pa.float32())
    found = vectors("out.parquet")
    assert found["b.pdf", None] is None
    assert_close([found["a.tiff", page] for page in (1, 2, 3)], [oracle.embed({"image": each})[1] for each in images])
    assert "3 pages answered" in command(*job) and not command.loads

    shaped = ("--system-prompt", "Find the page.", "--pooler-config", '{"dimensions": 8}')
    assert "Out of date: 3" in command(*job, *shaped, status=1)
    command(*job, *shaped, "--redo-changed")
    expected = oracle.embed({"image": images[0]}, "Find the page.")[1][:8]
    assert_close(vectors("out.parquet")["a.tiff", 1], expected / np.linalg.norm(expected))
    assert "writes no text" in command(*job, "--max-tokens", "9", status=1)
    assert "holds something other" in command(*FILES, "-o", "out.parquet", status=1)


def test_the_stages_of_ray_data_give_the_same_vectors(command, engine, embedding_checkpoint, monkeypatch):
    monkeypatch.setattr(stages, "EngineClient", lambda _: contextlib.nullcontext(engine))
    monkeypatch.setattr(stages, "temporary_files_in_scratch", contextlib.nullcontext)
    write("in/a.pdf", PAGES[:2])
    command(str(embedding_checkpoint), "--files", "in", "-o", "own.jsonl")
    settings = Settings.from_mapping({"model": str(embedding_checkpoint)})
    question = Question(settings.engine, SamplingParams(), "", embeds=True)
    options = MediaLoader(settings.engine, engine.checkpoint, trusted=True).defaults.image
    pages = stages.split_files(pa.table({"path": ["in/a.pdf"]}), None, question)
    [drawn] = stages.render_pages(pages, None, question, options, 2)
    table = asyncio.run(stages.EngineStage(JobModel(settings, {}), question, None, None)(drawn))
    assert_close(table["embedding"].to_pylist(), [vectors("own.jsonl")["a.pdf", page] for page in (1, 2)])


def test_a_server_gives_the_same_vectors(command, engine, embedding_checkpoint):
    write("in/a.tiff", PAGES[:2])
    command(str(embedding_checkpoint), "--files", "in", "-o", "own.jsonl")
    backend = LocalBackend(engine, log_requests=False)
    with serving(engine, embedding_checkpoint, backend=backend, served_model_name="model") as api:
        command("model", "--files", "in", "--server", api.url, "--runner", "pooling", "-o", "served.parquet")
    own, served = vectors("own.jsonl"), vectors("served.parquet")
    assert len(own) == 2
    assert_close([served[key] for key in own], list(own.values()))


def test_a_file_of_requests_may_ask_for_embeddings(command, embedding_checkpoint, oracle):
    lines = [line("a", "/v1/embeddings", input=["Hello", "world"]), line("azure", "/embeddings", input="Hello")]
    Path("in.jsonl").write_text("\n".join([*lines, line("chat", messages=[{"role": "user", "content": "Hi"}])]))
    assert "2 lines answered, with 1 error" in command(str(embedding_checkpoint), "-i", "in.jsonl", "-o", "out.jsonl")
    responses = {each["custom_id"]: each["response"] for each in read_records(Path("out.jsonl"))}
    found = [each["embedding"] for name in ("a", "azure") for each in responses[name]["body"]["data"]]
    assert_close(found, [oracle.embed({"text": text})[1] for text in ("Hello", "world", "Hello")])
