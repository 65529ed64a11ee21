"""Jobs that read and write on SeaweedFS."""

import csv
import io
import secrets
import shutil
import signal
import time
from pathlib import Path

import pandas as pd
import pytest

from benchmarks.service import VL_SERVE, started
from tests.serve.batch.jobs import PAGES, write
from tests.serve.batch.seaweedfs import seaweedfs
from vl_engine.demo.drawings import PAGE_QUESTION

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed`")]
ANSWERS = [page.answer for page in PAGES]


@pytest.fixture(scope="module")
def store():
    with seaweedfs() as store:
        yield store


class Job:
    """On a PDF, in a folder of its own in the bucket."""

    def __init__(self, store):
        self._client, self._folder = store.client, secrets.token_hex(4)
        self.url = f"s3://data/{self._folder}"

    def upload(self, pages):
        write("a.pdf", pages)
        self._client.put_object(Bucket="data", Key=f"{self._folder}/in/März 1/a.pdf", Body=Path("a.pdf").read_bytes())

    def words(self, output):
        return "demo", "--files", f"{self.url}/in", "--prompt", PAGE_QUESTION, "-o", f"{self.url}/{output}"

    def read(self, name):
        return self._client.get_object(Bucket="data", Key=f"{self._folder}/{name}")["Body"].read().decode("utf-8-sig")

    def texts(self):
        return list(pd.read_parquet(f"{self.url}/out.parquet").sort_values("page")["text"])


@pytest.fixture
def job(store, aws, command):
    aws(store.environment)
    store.fault = lambda request: None
    (job := Job(store)).upload(PAGES[:3])
    return job


def test_each_format_is_written_and_follows_a_changed_file(job, command):
    outputs = [job.words("out.parquet"), job.words("out.csv"), (*job.words("md"), "--output-format", "markdown")]
    for pages in PAGES[:3], PAGES[3:5]:
        job.upload(pages)
        for words in outputs:
            command(*words)
            command(*words)
            assert not command.loads
        expected = [page.answer for page in pages]
        assert job.texts() == expected == job.read("md/März 1/a.md").strip().split("\n\n")[1::2]
        assert [row["text"] for row in csv.DictReader(io.StringIO(job.read("out.csv")))] == expected


def test_a_job_outlasts_eight_seconds_of_503(job, store, command):
    refusals = []

    def fault(request):
        if refusals or "/part-" in request.path:
            refusals.append(time.monotonic())
            return 503 if refusals[-1] - refusals[0] < 8 else None

    store.fault = fault
    command(*job.words("out.parquet"))
    assert refusals[-1] - refusals[0] >= 8 and job.texts() == ANSWERS[:3]


@pytest.mark.parametrize("output", ["s3://reader:fake@data/out.parquet", "s3://reader:fake@data/out.csv"])
def test_an_output_that_cannot_be_written_is_found_before_the_model_loads(job, command, output):
    began = time.monotonic()
    assert "ACCESS_DENIED" in command(*job.words("out.parquet"), "-o", output, status=1)
    assert not command.loads and time.monotonic() - began < 30


def test_sigterm_during_an_upload_leaves_a_whole_part(job, store, command):
    job.upload(PAGES)
    flags = "--max-num-seqs", "1", "--kv-cache-memory-bytes", "64MiB"
    with started([*VL_SERVE, "batch", *job.words("out.parquet"), *flags]) as running:

        def fault(request):
            if "/part-" in request.path:
                store.fault = lambda request: None
                running.process.send_signal(signal.SIGTERM)
                time.sleep(1)

        store.fault = fault
        assert running.process.wait(240) == 130, running.output()
    written = len(job.texts())
    command(*job.words("out.parquet"))
    assert written and len(command.requests) == len(PAGES) - written and job.texts() == ANSWERS
