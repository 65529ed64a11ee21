import json
import shutil

import pytest

from benchmarks.wide import content, report, results
from benchmarks.wide.__main__ import main
from benchmarks.wide.interfaces import NoAnswerError
from benchmarks.wide.results import Answer, Sample
from benchmarks.wide.runner import check_work
from benchmarks.wide.workloads import BASELINE, OURS, RERANKER, UNQUANTISED, VLLM, WORKLOADS
from testbed import standins
from vl_engine import LLM, SamplingParams

BY_NAME = {workload.name: workload for workload in WORKLOADS}


@pytest.fixture
def run(tmp_path):
    """Runs the benchmark at toy size, with the tiny stand-in in place of the 3B's widths."""
    shutil.copytree(standins.cached(standins.tiny, max_positions=8192), tmp_path / "models" / "qwen2_5_vl")

    def run(*arguments):
        folders = ["--models", str(tmp_path / "models"), "--output", str(tmp_path / "run")]
        return main(["--toy", *folders, *arguments]), results.read([tmp_path / "run"])

    return run


@pytest.fixture
def pdf(tmp_path):
    standins.picture(0, 153, 198).save(tmp_path / "scan.pdf")
    return tmp_path / "scan.pdf"


def samples(workload, unit, **values):
    names = {"ours": OURS, "vllm": VLLM, "baseline": BASELINE}
    return [
        Sample(workload, "chat", names[system], number, unit, value)
        for system, rounds in values.items()
        for number, value in enumerate(rounds, 1)
    ]


@pytest.mark.slow
def test_features_run_through_both_http_apis(run):
    features = ["start-up", "repeat", "short-video", "sampling", "logprobs", "new-schema"]
    status, measured = run("--workloads", *features, "--interfaces", "chat", "responses", "--rounds", "1")
    assert status == 0
    expected = {(name, interface) for name in features[1:] for interface in ("chat", "responses")}
    assert {(each.workload, each.interface) for each in measured if each.value} > expected | {("start-up", "chat")}
    assert all(answer.cached_tokens for each in measured if each.workload == "repeat" for answer in each.answers)


@pytest.mark.slow
def test_4_bit_weights_take_turns_with_unquantised_ones_and_a_broken_peer_stops_nothing(run, tmp_path, capsys):
    status, measured = run("--workloads", "4-bit", "--interfaces", "llm", "--vllm", shutil.which("false"))
    assert status == 0
    turns = [each.system for each in measured if each.workload == "4-bit" and each.value]
    assert turns == [OURS, UNQUANTISED, UNQUANTISED, OURS, OURS, UNQUANTISED]
    ratios = json.loads((tmp_path / "run" / "ratios.json").read_text())
    assert {(row["workload"], row["target"]) for row in ratios} == {("4-bit", "1.8x"), ("memory: qwen2_5_vl-awq", "")}
    assert "4-bit, llm, vLLM: It did not start" in capsys.readouterr().out


@pytest.mark.slow
def test_pages_are_embedded_and_documents_reranked(run, tmp_path, monkeypatch):
    standins.tiny_qwen3(tmp_path / "models" / "qwen3_vl", text={"max_position_embeddings": 8192})
    monkeypatch.setitem(RERANKER.settings["hf_overrides"], "classifier_from_token", ["n", "y"])  # a tiny vocabulary's
    status, measured = run("--workloads", "embed-pages", "rerank", "--rounds", "1")
    values = {each.workload: [len(answer.text.split()) for answer in each.answers] for each in measured if each.answers}
    assert (status, values) == (0, {"embed-pages": [32, 32], "rerank": [2]})


@pytest.mark.slow
def test_a_batch_job_is_timed(run):
    status, [job] = run("--workloads", "thumbnails", "--interfaces", "batch")
    assert status == 0 and job.value and [answer.output_tokens for answer in job.answers] == [4, 4]


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_systems_get_the_same_requests_and_only_cached_workloads_repeat_anything(workload, pdf):
    first, again, second = (content.requests(workload.toy(), name, [pdf], "demo") for name in "112")
    assert first == again
    different = 1 if workload.cached else len(first + second)
    assert len({body["cache_salt"] for body in first + second}) == (1 if workload.schema == "same" else different)
    if workload.media:
        turns = [body.get("query") or body["messages"][-1] for body in first + second]
        assert len({json.dumps(turn["content"][0]) for turn in turns}) == different


@pytest.mark.slow
def test_a_page_as_a_png_gives_the_answer_of_its_pdf(pdf):
    model = str(standins.cached(standins.tiny))
    pages = [content.requests(BY_NAME["pages"], "1", [pdf], png_model)[0]["messages"] for png_model in (None, model)]
    with LLM(model) as llm:
        of_pdf, of_png = (llm.chat(page, SamplingParams(temperature=0, logprobs=1))[0].outputs[0] for page in pages)
    assert of_png.token_ids == of_pdf.token_ids
    assert of_png.cumulative_logprob == pytest.approx(of_pdf.cumulative_logprob, abs=1e-5)


@pytest.mark.parametrize(
    "workload, output_tokens, cached_tokens, reason",
    [("pages", 4096, 0, "paper hit the length limit"), ("pages", 900, 1024, "from a cache"), ("text", 9, 0, "not 128")],
)
def test_a_loop_a_cache_hit_or_a_short_answer_gets_no_figure(workload, output_tokens, cached_tokens, reason):
    with pytest.raises(NoAnswerError, match=reason):
        check_work(BY_NAME[workload], [Answer("", 1142, output_tokens, cached_tokens, page="paper")])


def test_ratios_are_of_medians_with_the_worst_first_and_higher_is_always_better():
    rows = report.ratios(
        samples("one-stream", "tokens/s", ours=[1, 30, 31], vllm=[19, 20, 900])
        + samples("1080p", "s a request", ours=[2], vllm=[8], baseline=[1.8])
        + samples("start-up", "s to start", ours=[3], baseline=[1.5])
    )
    assert [(row.workload, row.peer, row.ratio, row.met) for row in rows] == [
        ("start-up", BASELINE, 0.5, True),
        ("1080p", BASELINE, 0.9, False),
        ("one-stream", VLLM, 1.5, False),
        ("1080p", VLLM, 4, True),
    ]


def test_pages_report_tokens_a_step_and_whether_the_answers_agree():
    def page(name, text, accepted):
        return Answer(text, 1000, 300, 0, accepted, name, has_text_layer=name == "paper")

    ours, theirs = [page("paper", "a b", 200), page("scan", "a b c d", 0)], [page("paper", "a b", None)]
    theirs.append(page("scan", "a b c e", None))
    lines = report.render(
        [Sample("pages", "chat", name, 1, "pages/s", 1, answers=each) for name, each in ((OURS, ours), (VLLM, theirs))]
    ).splitlines()
    assert lines[-3].split() == ["paper", "yes", "300", "3.00", "the", "same"]
    assert "1.00" in lines[-2] and "75.0% of the words alike" in lines[-2]
    assert lines[-1] == "With a text layer: 3.00 tokens a step, at least 2.5: met"


def test_a_later_run_replaces_only_the_workloads_that_it_measured(tmp_path):
    runs = {"early": samples("text", "tokens/s", ours=[1, 2]) + samples("images", "tokens/s", ours=[3])}
    runs["late"] = samples("text", "tokens/s", ours=[4])
    for name, measured in runs.items():
        (tmp_path / name).mkdir()
        for sample in measured:
            results.append(tmp_path / name, sample)
    assert [sample.value for sample in results.read([tmp_path / "early", tmp_path / "late"])] == [3, 4]
