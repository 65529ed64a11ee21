import base64
import fcntl
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.service import VL_SERVE, started
from testbed.standins import picture
from testbed.stores import LoopbackStore
from tests.engine.inputs.media.files import saved
from tests.serve.batch.jobs import line, text
from tests.serve.servers import COMPLETIONS, HELLO, RESPONSES
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.config.settings import EngineSettings
from vl_engine.demo.drawings import example
from vl_engine.errors import EngineDeadError
from vl_serve.batch.lines import read_lines
from vl_serve.batch.provenance import Provenance
from vl_serve.settings import ServiceSettings


def read(path):
    return [json.loads(result) for result in path.read_bytes().splitlines()]


@pytest.fixture
def run(command):
    def run(content, *flags, status=0):
        Path("in.jsonl").write_bytes(content)
        command("demo", "-i", "in.jsonl", "-o", "out.jsonl", *flags, status=status)
        return read(Path("out.jsonl"))

    return run


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", "\n \n")],
)
def test_a_file_gives_the_same_results_however_it_was_saved(run, encoding, newline):
    question = example(1, "shape")
    lines = [
        line("é", messages=question.messages(), stream=True),
        line("b", COMPLETIONS, prompt="a", guided_choice=["红\u2028"]),
    ]
    results = run(newline.join(lines).encode(encoding))
    assert {result["custom_id"]: text(result) for result in results} == {"é": question.answer, "b": "红\u2028"}
    assert all(result["error"] is None and result["response"]["status_code"] == 200 for result in results)
    assert run("\n".join(reversed(lines)).encode()) == results  # saved again another way, nothing is left to do


def test_each_bad_line_gets_an_error_with_its_number_and_the_rest_run(run):
    good = line("good", messages=HELLO, max_tokens=1)
    faults = {
        b"{not json": "not valid JSON",
        b'{"custom_id": "caf\xe9"}': "not valid UTF-8",
        b'{"body": {}}': "custom_id must be a string",
        good.encode(): "Line 1 has the same custom_id",
        line("a", "/v1/moderations").encode(): "url must be",
        line("b", messages=HELLO, temperature=-1).encode(): "temperature must be",
        line("c", messages=HELLO, model="other").encode(): "not served here",
        line("d", messages=HELLO).replace('"body"', '"bdy"').encode(): "Did you mean 'body'?",
        line("e", messages=HELLO, user="a" * 3_000_000).encode(): "max_body_bytes (1000)",
    }
    results = run(
        b"\n".join([good.encode(), b"", *faults, line(7, messages=HELLO).encode()]), "--max-body-bytes", "1000"
    )
    errors = {result["error"]["line"]: result["error"]["message"] for result in results if result["error"]}
    assert sorted(errors) == list(range(3, 3 + len(faults)))
    for number, words in enumerate(faults.values(), 3):
        assert words in errors[number]
    assert {result["custom_id"] for result in results if result["response"]} == {"good", 7}


def test_a_result_that_a_kill_cut_short_is_made_again(run, tmp_path):
    content = "\n".join(
        ["bad", "bad", *(line(str(number), messages=HELLO, max_tokens=1) for number in range(3))]
    ).encode()
    first = run(content)
    (tmp_path / "out.jsonl").write_bytes((tmp_path / "out.jsonl").read_bytes()[:-20])
    second = run(content)
    assert second[:4] == first[:4] and [result["id"] for result in second] == [result["id"] for result in first]


def test_lines_that_a_dead_engine_left_unanswered_are_not_recorded(run, engine, monkeypatch):
    async def dead(request):
        raise EngineDeadError("A rank died.")
        yield

    content = line("a", messages=HELLO, max_tokens=1).encode()
    with monkeypatch.context() as patch:
        patch.setattr(engine, "generate", dead)
        assert run(content, status=1) == []
    assert [result["error"] for result in run(content)] == [None]


@pytest.mark.parametrize(
    "content", [line("a"), line("a") + "\n", "notes\n", '{"id": "mine"}\n', '{"id": "batch_req_"}']
)
def test_a_file_that_holds_anything_else_is_not_overwritten(batch, content):
    Path("in.jsonl").write_text(line("a"))
    OUT.write_text(content)
    assert "holds something other than" in batch(status=1) and OUT.read_text() == content


def test_two_jobs_cannot_write_to_one_file(batch):
    Path("in.jsonl").write_text(line("a"))
    with OUT.open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "Another job" in batch(status=1)


def test_a_line_of_exactly_the_limit_is_read(tmp_path):
    (tmp_path / "in").write_text(f"{line('a')}\r\n{line('bb')}\n{line('c')}")
    lines = read_lines(tmp_path / "in", ServiceSettings(max_body_bytes=len(line("a"))))
    assert [entry.failure is None for entry in lines] == [True, False, True]


@pytest.mark.slow
def test_a_killed_job_resumes_without_losing_or_repeating_a_line(tmp_path):
    count, requests, results = 120, tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    padding = {"max_tokens": 24, "ignore_eos": True, "echo": True}
    requests.write_text("\n".join(line(f"{n}", COMPLETIONS, prompt=f"<{n}>", **padding) for n in range(count)))
    command = [*VL_SERVE, "batch", "demo", "-i", requests, "-o", results, "--kv-cache-memory-bytes", "64MiB"]
    with started([*command, "--max-num-seqs", "1"]) as job:
        job.wait_for(lambda: results.exists() and results.read_bytes().count(b"\n") >= 5)
        job.process.kill()
        job.process.wait()
    before = results.read_bytes()
    assert before.count(b"\n") < count

    resumed = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert resumed.returncode == 0 and f"{count} lines answered" in resumed.stderr, resumed.stderr
    assert results.read_bytes().startswith(before[: before.rindex(b"\n")])
    assert sorted(int(result["custom_id"]) for result in read(results)) == list(range(count))
    assert all(text(result).startswith(f"<{result['custom_id']}>") for result in read(results))


@pytest.fixture
def batch(command):
    return lambda *flags, model="demo", status=0: command(
        model, "-i", "in.jsonl", "-o", "out.jsonl", *flags, status=status
    )


HERE = ("--allowed-local-media-path", ".")
OUT = Path("out.jsonl")


def write_scans(count):
    lines = []
    for number in range(count):
        picture(number, 112, 112).save(f"{number}.png")
        content = [{"type": "image_url", "image_url": {"url": f"{number}.png"}}]
        lines.append(line(f"{number}", messages=[{"role": "user", "content": content}], max_tokens=1, ignore_eos=True))
    Path("in.jsonl").write_text("\n".join(lines))


def redone(before):
    """The custom_ids whose result differs from that in `before`. Each line must still have exactly one."""
    after = read(OUT)
    assert sorted(str(each["custom_id"]) for each in after) == sorted(str(each["custom_id"]) for each in before)
    return sorted(result["custom_id"] for result in after if result["custom_id"] and result not in before)


def test_failed_lines_are_explained_and_run_again_once_the_cause_is_gone(batch, command):
    write_scans(3)
    Path("in.jsonl").write_text(f"{line('text', messages=HELLO)}\nbad\n{Path('in.jsonl').read_text()}")
    told = batch()
    assert "1 line answered, with 4 errors" in told
    assert "allowed_local_media_path" in told.partition("The commonest error, in 3 records from ")[2]
    before = read(OUT)
    assert "1 line answered" in batch() and not command.loads
    assert "1 line answered" in batch("--retry-failed") and command.loads
    assert "4 lines answered, with 1 error" in batch(*HERE) and redone(before) == ["0", "1", "2"]


def test_a_changed_picture_is_asked_about_again_and_changed_settings_need_a_choice(batch):
    write_scans(3)
    batch(*HERE)
    before = read(OUT)
    shutil.copy("0.png", "copy.png")
    Path("copy.png").replace("0.png")
    picture(9, 112, 112).save("1.png")
    batch(*HERE, "--max-num-seqs", "3")
    assert redone(before) == ["1"]

    before, smaller = read(OUT), ("--mm-processor-kwargs.max_pixels", "5000")
    told = batch(*HERE, *smaller, status=1)
    assert '3 earlier answers, since mm_processor_kwargs was the default and is {"max_pixels": 5000}' in told
    assert "allowed_local_media_path" in batch(*smaller, "--redo-changed", status=1) and not redone(before)
    batch(*HERE, *smaller, "--redo-changed")
    assert redone(before) == ["0", "1", "2"]


def test_an_id_has_one_result_through_an_edit_and_its_undoing(run):
    for word in ("one", "two", "one"):
        [result] = run(line("a", COMPLETIONS, prompt="a", guided_choice=[word]).encode())
        assert text(result) == word


def test_a_url_may_lack_its_version_as_azures_do(run):
    [result] = run(line("a", "/chat/completions", messages=HELLO, model="demo", max_tokens=1).encode())
    assert result["response"]["body"]["object"] == "chat.completion"


def test_a_line_without_a_url_is_a_chat(run):
    [result] = run(json.dumps({"custom_id": "a", "body": {"messages": HELLO, "max_tokens": 1}}).encode())
    assert result["response"]["body"]["object"] == "chat.completion"


def test_earlier_answers_stay_whatever_their_id_and_without_the_last_line_end(run):
    [first] = run(line("batch_req_1", messages=HELLO, max_tokens=1).encode())
    OUT.write_bytes(OUT.read_bytes().rstrip())
    kept, second = run(line("batch_req_2", messages=HELLO, max_tokens=1).encode())
    assert kept == first and second["custom_id"] == "batch_req_2"


@pytest.mark.parametrize(("fault", "is_outage"), [(503, True), (429, True), ("hang up", True), (404, False)])
def test_an_outage_of_a_pictures_host_is_no_fault_of_the_line(batch, fault, is_outage):
    with LoopbackStore() as host:
        host.fault = lambda request: fault
        content = [{"type": "image_url", "image_url": {"url": f"{host.url}/a.png"}}]
        lines = line("a", messages=HELLO, max_tokens=1), line("b", messages=[{"role": "user", "content": content}])
        Path("in.jsonl").write_text("\n".join(lines))
        for _ in range(2):
            assert "could not be fetched" in batch("--allow-private-media-urls", status=int(is_outage))
        assert len(host.requests) == 1 + is_outage


def test_a_tool_call_that_a_limit_cut_is_an_error(run):
    parameters = {"type": "object", "properties": {"a": {"const": "circle " * 20}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    [result] = run(line("a", messages=HELLO, max_tokens=8, tools=tools, tool_choice="required").encode(), status=1)
    assert result["error"]["code"] == "length" and result["response"]


def test_json_that_a_limit_cut_is_an_error_that_keeps_its_text(run):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": ["circle"] * 9}}}
    lines = [
        line("json", messages=HELLO, max_tokens=4, response_format=schema),
        line("b", messages=HELLO, max_tokens=1),
    ]
    results = {result["custom_id"]: result for result in run("\n".join(lines).encode())}
    assert results["json"]["error"]["code"] == "length" and text(results["json"]).startswith("[")
    assert results["b"]["error"] is None


def test_a_lines_sample_does_not_depend_on_the_others(run):
    lines = [line(name, COMPLETIONS, prompt="a", temperature=9, max_tokens=9).encode() for name in "abc"]
    together = {result["custom_id"]: text(result) for result in run(b"\n".join(lines))}
    OUT.unlink()
    assert text(run(lines[2])[0]) == together["c"] != together["a"]


def test_a_model_may_be_moved_but_not_changed(batch):
    Path("in.jsonl").write_text(line("a", messages=HELLO))
    weights = shutil.copytree(DEMO_FOLDER, Path("moved")) / "model.safetensors"
    batch(model="moved")
    assert "Out of date" not in batch("--max-model-len", "999")  # the answer was not cut short
    weights.write_bytes(weights.read_bytes()[:-50_000] + bytes(50_000))
    assert "since the model's files changed" in batch(model="moved", status=1)
    assert "since the model was moved" in batch(model=str(weights.parent.resolve()), status=1)


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ({"messages": [{"content": [{"type": "video_url", "video_url": {"url": "a.mp4"}}]}]}, True),
        ({"messages": [{"content": [{"type": "video", "video": ["a.png", "b.png"]}]}]}, True),
        ({"prompt": "a", "truncate_prompt_tokens": -1}, True),
        ({"prompt": "a", "truncate_prompt_tokens": None}, False),
        ({"input": "a", "truncation": "auto"}, True),
        ({"input": "a", "truncation": "disabled"}, False),
        ({"messages": [{"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}, False),
    ],
)
def test_the_length_of_the_context_counts_for_a_prompt_that_is_fitted_to_it(body, counts):
    before, now = (Provenance(EngineSettings(model="demo", max_model_len=length), {}, {}) for length in (512, 1024))
    differences = now.differences(before.of_line({"body": body}), with_limits=False)
    assert differences == ["max_model_len was 512 and is 1024"] * counts


def test_a_kill_during_a_retry_loses_nothing_and_leaves_no_double(batch, command):
    write_scans(2)
    batch(status=1)
    failures = OUT.read_bytes()
    batch(*HERE)
    OUT.write_bytes(failures + OUT.read_bytes().splitlines(keepends=True)[0])
    assert "2 lines answered, with 0 errors" in batch(*HERE)
    assert len(read(OUT)) == 2 and len(command.requests) == 1


@pytest.mark.parametrize(
    "written",
    [
        json.dumps,
        lambda requests: json.dumps(requests, indent=2).replace("\n", "\r\n"),
        lambda requests: "\n".join(json.dumps(request, indent=2) for request in requests),
    ],
    ids=["array", "indented array", "indented objects"],
)
@pytest.mark.parametrize("chunk", [9, 23, 2**16])
def test_json_that_spans_lines_holds_the_same_requests(tmp_path, monkeypatch, written, chunk):
    monkeypatch.setattr("vl_serve.batch.request_file._CHUNK", chunk)
    lines = [line(f"é]{number}", messages=HELLO, stream=False, top_p=1e-05) for number in range(30)]
    (tmp_path / "lines").write_text("\n".join(lines))
    (tmp_path / "json").write_text(written(list(map(json.loads, lines))), "utf-8-sig")
    ids = [[entry.id for entry in read_lines(tmp_path / name, ServiceSettings())] for name in ("lines", "json")]
    assert ids[0] == ids[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"%PDF-1.7\n" + b"\x93 0 obj\n" * 1000, "neither JSON Lines nor a JSON array: it begins with '%PDF-1.7"),
        (b"custom_id,prompt\na,b", "neither JSON Lines nor a JSON array"),
        (b'[\n{"custom_id": "a"},\n{"custom_id" "b"}\n]', "at line 3: Expecting ':' delimiter"),
        (b'[{"custom_id": "a"},\n', "at line 2: the array is not closed"),
        (b'[{"role": "user"}]\n[{"role": "user"}]', "at line 2: there is more after the array"),
        (b"[]", "holds no request"),
    ],
    ids=["pdf", "csv", "syntax", "unclosed", "arrays", "empty"],
)
def test_a_file_that_is_no_batch_is_refused_at_once(batch, content, cause):
    Path("in.jsonl").write_bytes(content)
    assert cause in batch(status=1) and not OUT.exists()


def test_a_line_may_call_the_responses_api(run):
    question = example(1, "shape")
    image = {"type": "input_image", "image_url": question.drawings[0].data_url()}
    content = [image, {"type": "input_text", "text": question.question}]
    [result] = run(line("a", RESPONSES, input=[{"role": "user", "content": content}], top_logprobs=1).encode())
    [part] = result["response"]["body"]["output"][0]["content"]
    assert part["text"] == question.answer and part["logprobs"][0]["top_logprobs"]


def test_a_line_may_have_media_io_kwargs_and_a_strict_schema(run):
    video = "data:video/jpeg;base64," + ",".join([base64.b64encode(saved(picture(0), "JPEG")).decode()] * 20)
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    body = {
        "messages": [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": video}}]}],
        "media_io_kwargs": {"video": {"fps": 10, "do_sample_frames": True}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}},
    }
    [result] = run(line("a", **body).encode())
    assert (result["response"]["body"]["media"][0]["frames"], json.loads(text(result))) == (4, {"a": 1})
