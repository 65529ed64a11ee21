"""Checkpoints from S3 and from the hub, through stores on loopback that fail."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download

from testbed.stores import files_in
from vl_engine import LLM, SamplingParams, retry
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER, Checkpoint
from vl_engine.checkpoints.remote import s3
from vl_engine.checkpoints.remote.hub import HubFiles
from vl_engine.demo.drawings import example
from vl_engine.errors import StartupError

URL, WEIGHTS = "s3://models/demo", (DEMO_FOLDER / "model.safetensors").read_bytes()


@pytest.fixture(autouse=True)
def small_ranges_and_short_pauses(monkeypatch):
    monkeypatch.setattr(s3, "RANGE_BYTES", 100_000)
    monkeypatch.setattr(retry, "FIRST_PAUSE_S", 0.002)
    monkeypatch.setattr(retry, "LONGEST_PAUSE_S", 0.05)


def weight_reads(store):
    return [each for each in store.requests if each.path.endswith(".safetensors") and each.command == "GET"]


def weights_of(checkpoint):
    [path] = checkpoint.weight_files()
    return path.read_bytes()


def test_pauses_double_up_to_a_limit_and_end_at_the_deadline(monkeypatch):
    pauses = []
    monkeypatch.setattr(retry, "time", type("Clock", (), {"monotonic": lambda: sum(pauses)}))
    with pytest.raises(ZeroDivisionError):
        retry.Retry("divide", lambda error: True, 2).call(lambda: 1 / 0, pauses.append)
    assert sum(pauses) == pytest.approx(2)
    for number, pause_s in enumerate(pauses[:-1]):
        assert 0.5 <= pause_s / min(retry.FIRST_PAUSE_S * 2**number, retry.LONGEST_PAUSE_S) <= 1


def test_the_time_and_the_pauses_start_again_after_an_attempt_that_got_further(monkeypatch):
    pauses = []
    monkeypatch.setattr(retry, "time", type("Clock", (), {"monotonic": lambda: sum(pauses)}))
    with pytest.raises(ZeroDivisionError):
        further_once = retry.Retry("divide", lambda error: True, 2, progress=lambda: int(len(pauses) >= 30))
        further_once.call(lambda: 1 / 0, pauses.append)
    assert pauses[30] <= retry.FIRST_PAUSE_S < retry.LONGEST_PAUSE_S / 2 <= pauses[29]
    assert sum(pauses[30:]) == pytest.approx(2)


def test_weights_come_whole_from_a_bucket_that_fails_two_requests_in_three(bucket):
    rng = random.Random(0)
    bucket.fault = lambda request: rng.choice([None, None, "cut", "cut", "hang up", 503])
    checkpoint = Checkpoint(URL)
    assert weights_of(checkpoint) == WEIGHTS
    assert files_in(DEMO_FOLDER).items() <= files_in(checkpoint.folder).items()


def test_ranges_are_read_at_the_same_time(bucket):
    checkpoint, together, count = Checkpoint(URL), threading.Barrier(8, timeout=30), itertools.count()

    def wait_for_the_others(request):
        if next(count) < together.parties:
            together.wait()

    bucket.fault = wait_for_the_others
    assert weights_of(checkpoint) == WEIGHTS and not together.broken


@pytest.mark.parametrize("url", [URL, f"{URL}/", "S3://models//demo"])
def test_opening_reads_no_weights_and_nothing_of_a_neighbouring_folder(bucket, url):
    bucket.objects |= {"demo-2/config.json": b"", "demo/old/config.json": b""}
    assert Checkpoint(url).config == Checkpoint("demo").config
    assert weight_reads(bucket) == []


def test_replicas_on_a_node_download_once_and_a_known_revision_needs_no_request(bucket):
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: weights_of(Checkpoint(URL)), range(3))) == {WEIGHTS}
    assert len(weight_reads(bucket)) == -(-len(WEIGHTS) // s3.RANGE_BYTES)
    revision = Checkpoint(URL).revision
    bucket.requests.clear()
    assert weights_of(Checkpoint(URL, revision)) == WEIGHTS and bucket.requests == []


def test_files_that_are_overwritten_are_never_mixed_with_the_old(bucket, tmp_path):
    opened = Checkpoint(URL)
    bucket.objects["demo/README.md"] = b"No part of the model."
    assert Checkpoint(URL).revision == opened.revision
    bucket.objects["demo/model.safetensors"] = WEIGHTS[::-1]
    with pytest.raises(StartupError, match="have changed"):
        opened.weight_files()
    with pytest.raises(StartupError, match="have changed"):
        Checkpoint(URL, opened.revision, download_dir=str(tmp_path / "another node"))
    assert weights_of(Checkpoint(URL)) == WEIGHTS[::-1]


def test_a_download_that_is_given_up_leaves_no_file_and_the_next_succeeds(bucket):
    checkpoint = Checkpoint(URL, retry_s=0.05)
    bucket.fault = lambda request: 500 if request.headers["Range"].startswith("bytes=200000-") else None
    with pytest.raises(StartupError, match=r"Cannot read s3://models/demo: .*500"):
        checkpoint.weight_files()
    assert list(checkpoint.folder.glob("model.*")) == []
    bucket.fault = lambda request: None
    assert weights_of(checkpoint) == WEIGHTS


@pytest.mark.parametrize(
    ("url", "options", "environment", "message"),
    [
        ("s3://", {}, {}, "names no bucket"),
        ("s3://../demo", {}, {}, "names no bucket"),
        ("s3://absent/demo", {}, {}, "NoSuchBucket"),
        ("s3://models/dem", {}, {}, "has no config.json"),
        (URL, {"revision": "main"}, {}, "has no revision 'main'"),
        (URL, {"download_dir": "/dev/null"}, {}, "Cannot keep s3://models/demo in /dev/null"),
        (URL, {}, {"AWS_ACCESS_KEY_ID": "other"}, "s3:ListBucket and s3:GetObject"),
        (URL, {}, {"AWS_ACCESS_KEY_ID": ""}, "Unable to locate credentials. Set AWS_PROFILE"),
        (URL, {}, {"AWS_PROFILE": "absent"}, r"profile \(absent\) could not be found"),
    ],
)
def test_what_no_retry_would_mend_is_refused_at_once(bucket, monkeypatch, url, options, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=message):
        Checkpoint(url, **options)
    assert len(bucket.requests) <= 3  # the pages of one listing


def test_llm_answers_from_a_bucket_that_drops_connections_and_keeps_to_the_revision_it_opened(bucket):
    faults, question = itertools.cycle(["cut", None, "hang up", None]), example(1, "which")
    bucket.fault = lambda request: next(faults) if "Range" in request.headers else None
    with LLM(URL, device="cpu", kv_cache_memory_bytes="64MiB") as llm:
        [answer] = llm.chat(question.messages(), SamplingParams(temperature=0))
    assert answer.outputs[0].text == question.answer
    assert len([each for each in bucket.requests if "list-type" in each.path and "token" not in each.path]) == 1


@pytest.mark.parametrize("fault", [503, 429, "hang up"])
def test_an_outage_of_the_hub_is_waited_out(hub, fault, caplog):
    faults = itertools.repeat(fault, 4)
    hub.fault = lambda request: next(faults, None) if "/tree/" not in request.path else None
    assert weights_of(Checkpoint("someone/model")) == WEIGHTS
    assert "Could not download someone/model" in caplog.text


def test_outages_between_a_model_s_files_do_not_add_up(hub, monkeypatch):
    """Each attempt gets one more file, and each pause takes longer than the whole limit."""
    shards = {f"{number}.shard": bytes([number]) for number in range(4)}
    hub.publish(shards)
    failures = []

    def fail_after_the_next_file(request):
        name = request.path.rpartition("/")[2]
        return 503 if name in shards and shards[name][0] > len(failures) else None

    def clock():
        failures.append(None)
        return 100.0 * len(failures)

    hub.fault = fail_after_the_next_file
    monkeypatch.setattr(retry, "time", type("Clock", (), {"monotonic": clock}))
    monkeypatch.setattr("huggingface_hub.utils._http.time", type("Clock", (), {"sleep": lambda seconds: None}))
    assert files_in(HubFiles("someone/model", None, None, retry_s=60).fetch(["*"])) == shards
    assert len(failures) == 3


@pytest.fixture
def xet_hub(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    hub.serve_through_xet(WEIGHTS, tmp_path / "store")
    return hub


def test_weights_come_through_xet(xet_hub):
    assert weights_of(Checkpoint("someone/model")) == WEIGHTS and weight_reads(xet_hub) == []


def test_a_disk_that_fills_under_xet_fails_at_once(xet_hub, monkeypatch):
    download, attempts = file_download.xet_get, []

    def download_to_a_full_disk(*, incomplete_path, **arguments):
        attempts.append(incomplete_path)
        download(incomplete_path=Path("/dev/full"), **arguments)

    monkeypatch.setattr(file_download, "xet_get", download_to_a_full_disk)
    with pytest.raises(StartupError, match=r"Cannot keep someone/model in .*hub: No space left on device"):
        Checkpoint("someone/model", retry_s=5).weight_files()
    assert len(attempts) == 1


def test_a_cache_that_cannot_be_made_fails_at_once(hub):
    with pytest.raises(StartupError, match="Cannot keep someone/model in /dev/null: Not a directory"):
        Checkpoint("someone/model", download_dir="/dev/null", retry_s=5)
    assert len([each for each in hub.requests if "/tree/" in each.path]) <= 1


def test_an_outage_that_outlasts_the_limit_is_reported(hub):
    hub.fault = lambda request: 503
    with pytest.raises(StartupError, match=r"(?s)the model hub did not supply it: .*503"):
        Checkpoint("someone/model", retry_s=0.05)


@pytest.mark.parametrize(("model", "revision"), [("someone/else", None), ("someone/model", "v9"), ("a/b/c", None)])
def test_what_the_hub_does_not_have_is_not_asked_for_again(hub, model, revision):
    with pytest.raises(StartupError, match="the model hub did not supply it"):
        Checkpoint(model, revision)
    assert len([each for each in hub.requests if "/api/models/" in each.path]) <= 1


def test_a_checkpoint_keeps_to_its_commit_when_the_branch_moves(hub, tmp_path):
    opened = Checkpoint("someone/model")
    hub.publish(files_in(DEMO_FOLDER) | {"model.safetensors": b"newer"})
    elsewhere = Checkpoint("someone/model", opened.revision, download_dir=str(tmp_path / "another node"))
    assert weights_of(opened) == weights_of(elsewhere) == WEIGHTS
    assert weights_of(Checkpoint("someone/model")) == b"newer"


def test_an_index_left_behind_does_not_hide_whole_weights(hub):
    index = b'{"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}'
    hub.publish(files_in(DEMO_FOLDER) | {"model.safetensors.index.json": index})
    assert weights_of(Checkpoint("someone/model")) == WEIGHTS
