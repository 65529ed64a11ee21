"""The outputs for people: Markdown files, and tables with a schema's fields as columns."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from testbed.answerers import chat_completion, stand_in_model
from testbed.standins import GRANITE_DOCLING, downloaded
from tests.serve.batch.jobs import FILES, LINES, PAGES, line, write
from tests.serve.servers import HELLO
from vl_engine.errors import EngineDeadError, RequestError
from vl_serve.cli import main

MARKDOWN = ("--output-format", "markdown", "-o", "out")
DOCTAGS = (
    "<doctag><section_header_level_1><loc_1><loc_1><loc_99><loc_9>Costs</section_header_level_1>\n"
    "<otsl><loc_1><loc_20><loc_99><loc_90><ched>Item<ched>Sum<nl><fcel>Tea<fcel>3<nl></otsl>\n</doctag>"
)


def files():
    return {str(path.relative_to("out")): path.read_text() for path in Path("out").rglob("*.md")}


def answering(*answers):
    """The nth page of any file gets the nth answer: a text, a text and how it ended, or an exception."""

    def respond(body, settings):
        part = body["messages"][0]["content"][0]
        answer = answers[part["pages"] - 1 if isinstance(part, dict) and part["pages"] else 0]
        if isinstance(answer, Exception):
            raise answer
        return chat_completion(answer) if isinstance(answer, str) else chat_completion(*answer)

    return stand_in_model(respond)


def test_each_document_gets_a_file_with_its_pages_in_order_in_the_inputs_folders(command):
    write("in/a.pdf", PAGES[:3])
    write("in/a.png", PAGES[3:4])
    write("in/2025/März/b.png", PAGES[4:5])
    command(*FILES, *MARKDOWN)
    pages = "\n".join(f"<!-- page {number} -->\n\n{page.answer}\n" for number, page in enumerate(PAGES[:3], 1))
    expected = {"a.md": pages, "a.png.md": f"{PAGES[3].answer}\n", "2025/März/b.md": f"{PAGES[4].answer}\n"}
    assert files() == expected

    os.remove("out/a.md")
    Path("out/a.png.md").write_text("corrected by hand")
    command(*FILES, *MARKDOWN)
    assert files() == expected | {"a.png.md": "corrected by hand"} and not command.loads


def test_a_failed_page_is_marked_in_its_place(command):
    write("in/a.pdf", PAGES[:4])
    Path("in/b.pdf").write_text("no PDF")
    with answering("One", RequestError("It has <b>[no](x)</b> use."), ("Thr", "length"), "```markdown\n# Four\n```"):
        command(*FILES, *MARKDOWN)
    blocks = [block for block in files()["a.md"].strip().split("\n\n") if not block.startswith("<!-- page")]
    assert blocks[:3] == ["One", r"> **Page 2 failed.** It has &lt;b&gt;\[no\](x)&lt;/b&gt; use.", "Thr"]
    assert blocks[3].startswith("> **Page 3 is incomplete.** The length limit") and blocks[4:] == ["# Four"]
    assert files()["b.md"].startswith("> **This file failed.** The file ")


def test_a_file_appears_only_when_it_is_whole(command):
    write("in/a.png", PAGES[:1])
    write("in/b.pdf", PAGES[:2])
    with answering("One", EngineDeadError("A rank died.")):
        command(*FILES, *MARKDOWN, "--max-num-seqs", "1", status=1)
    assert files() == {"a.md": "One\n"}
    with answering("Again", "Two"):
        command(*FILES, *MARKDOWN)
    assert files()["b.md"] == "<!-- page 1 -->\n\nOne\n\n<!-- page 2 -->\n\nTwo\n"


def test_a_file_catches_up_with_its_records_after_a_failure_and_a_job_on_other_files(command, monkeypatch):
    write("in/a.png", PAGES[:1])
    write("in/b.png", PAGES[1:2])
    with answering("Old"):
        command(*FILES, *MARKDOWN)
    with answering("New"), monkeypatch.context() as patch:
        patch.setattr("vl_serve.batch.exports.as_markdown", mock.Mock(side_effect=OSError("The disk is full.")))
        command("demo", "--files", "in/a.png", "--prompt", "Other", *MARKDOWN, "--redo-changed", status=1)
    command("demo", "--files", "in/b.png", "--prompt", "Other", *MARKDOWN, "--keep-changed")
    command("demo", "--files", "in", "--prompt", "Other", *MARKDOWN, "--keep-changed")
    assert files() == {"a.md": "New\n", "b.md": "Old\n"} and not command.loads


@pytest.mark.parametrize(
    ("flags", "name"), [(MARKDOWN, "out/a.md"), (("-o", "out/a.csv"), "out/a.csv"), (("-o", "a.csv/"), "a.csv/b")]
)
def test_a_file_that_no_job_wrote_is_left_alone(command, flags, name):
    write("in/a.png", PAGES[:1])
    Path(name).parent.mkdir()
    Path(name).write_text("mine")
    assert "no job wrote it" in command(*FILES, *flags, status=1) and Path(name).read_text() == "mine"


def test_a_lines_file_stays_in_the_folder_whatever_its_id(command):
    Path("in.jsonl").write_text("\n".join(line(name, messages=HELLO) for name in ("a", "A", "../up", "/root", "")))
    with answering("Hi"):
        command(*LINES, *MARKDOWN)
    assert list(files().values()) == ["Hi\n"] * 5 and sorted(os.listdir()) == ["in.jsonl", "out"]
    assert len({name.casefold() for name in os.listdir("out") if name.endswith(".md")}) == 5


def test_long_ids_and_ids_in_any_script_name_their_files(command):
    names = ["报告 1.2", *(f"{'扫描件' * 30}{number}" for number in range(70))]
    Path("in.jsonl").write_text("\n".join(line(name, messages=HELLO) for name in names))
    with answering("Hi"):
        command(*LINES, *MARKDOWN)
    assert len(files()) == len(names) and "报告 1.2.md" in files()


@pytest.mark.parametrize(("output", "count"), [(("in", "--output-format", "markdown"), 3), (("in/out.csv",), 1)])
def test_the_output_may_lie_beside_inputs_whose_names_are_not_utf_8(command, output, count):
    write("in/a.png", PAGES[:1])
    for name in ("é".encode("latin-1"), "请".encode("gbk") * 40):
        shutil.copy("in/a.png", b"in/%s.png" % name)
    with answering("One"):
        command(*FILES, "-o", *output)
    assert "3 pages answered" in command(*FILES, "-o", *output) and not command.loads
    assert sum(name.endswith((".md", ".csv")) for name in os.listdir("in")) == count


def test_a_pruned_file_leaves_its_name_to_the_input_that_took_its_place(command):
    write("in/a.png", PAGES[:1])
    with answering("Old"):
        command(*FILES, *MARKDOWN)
    os.rename("in", "moved")
    with answering("New"):
        command("demo", "--files", "moved", *FILES[3:], *MARKDOWN, "--prune")
    assert files() == {"a.md": "New\n"}


def test_a_file_is_left_alone_though_an_earlier_job_meant_to_write_one_of_its_name(command):
    write("in/a.png", PAGES[:1])
    write("in/b.png", PAGES[:1])
    with answering(EngineDeadError("A rank died.")):
        command(*FILES, *MARKDOWN, status=1)
    Path("out/a.md").write_text("mine")
    with answering("One"):
        assert "no job wrote it" in command(*FILES, *MARKDOWN, status=1)
        command("demo", "--files", "in/b.png", *FILES[3:], *MARKDOWN)
    assert files() == {"a.md": "mine", "b.md": "One\n"}


@pytest.mark.parametrize(("cut", "shown"), [("```markdown\n# On", "# On"), ("A\n```c\nint", "A\n```c\nint\n```")])
def test_a_page_that_was_cut_in_a_block_of_code_does_not_take_in_the_next(command, cut, shown):
    write("in/a.pdf", PAGES[:2])
    with answering((cut, "length"), "Two"):
        command(*FILES, *MARKDOWN)
    assert files()["a.md"].startswith(f"<!-- page 1 -->\n\n{shown}\n\n> **Page 1 is incomplete.**")


def test_doctags_become_markdown_once_the_extra_is_there(command, monkeypatch):
    write("in/a.png", PAGES[:1])
    with answering(DOCTAGS), monkeypatch.context() as patch:
        patch.setitem(sys.modules, "docling_core.types.doc.document", None)
        assert "vl-serve[docling]" in command(*FILES, *MARKDOWN, status=1)
    command(*FILES, *MARKDOWN)
    heading, _, header, _, row = files()["a.md"].replace(" ", "").splitlines()
    assert (heading, header, row) == ("##Costs", "|Item|Sum|", "|Tea|3|") and not command.loads


@pytest.mark.slow
def test_granite_docling_turns_a_real_page_into_markdown(reference_files, tmp_path):
    try:
        model = str(downloaded(GRANITE_DOCLING))
    except OSError as error:
        pytest.skip(f"{GRANITE_DOCLING} is not available: {error}")
    job = ["--files", str(reference_files / "documents/mathfuncs.pdf"), "--prompt", "Convert this page to docling."]
    small = ["--mm-processor-kwargs", '{"size": {"longest_edge": 1024}}', "--kv-cache-memory-bytes", "512MiB"]
    assert main(["batch", model, *job, *small, "--output-format", "markdown", "-o", str(tmp_path)]) == 0
    markdown = (tmp_path / "mathfuncs.md").read_text()
    assert "## The 20 Most Important Mathematical Equations" in markdown and "<loc_" not in markdown


class Item(pydantic.BaseModel):
    name: str
    count: int


class Invoice(pydantic.BaseModel):
    number: str
    total: float | None
    paid: bool
    items: list[Item]
    page: int  # a record has such a column too
    other: int | str


INVOICE = {"number": "=1+1", "total": -2.5, "paid": True, "items": [{"name": "Thé", "count": 2}], "page": 7, "other": 1}


@pytest.fixture
def invoices(command):
    write("in/a.pdf", PAGES[:2])
    Path("invoice.json").write_text(json.dumps(Invoice.model_json_schema()))

    def run(output):
        with answering(json.dumps(INVOICE), ('{"number": "2', "length")):
            command(*FILES, "--schema", "invoice.json", "-o", output)

    return run


def test_a_schemas_fields_are_typed_columns_of_parquet(invoices):
    invoices("out.parquet")
    table = pq.read_table("out.parquet").sort_by("page")
    table = table.select(["number", "total", "paid", "items", "answer_page", "other"])
    item = pa.struct({"name": pa.string(), "count": pa.int64()})
    assert table.schema.types == [pa.string(), pa.float64(), pa.bool_(), pa.list_(item), pa.int64(), pa.string()]
    whole, cut = table.to_pylist()
    assert list(whole.values()) == [*list(INVOICE.values())[:-1], "1"] and set(cut.values()) == {None}


def test_they_are_columns_of_csv_too(invoices):
    invoices("out.csv")
    whole, cut = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert (whole["number"], whole["total"], whole["paid"], whole["answer_page"]) == ("'=1+1", "-2.5", "true", "7")
    assert json.loads(whole["items"]) == INVOICE["items"] and not whole["error"]
    assert (cut["page"], cut["text"], cut["number"]) == ("2", '{"number": "2', "") and "length limit" in cut["error"]


def tabled(command, properties, answer, output):
    """The row of one line, whose answer need not follow the schema."""
    Path("in.jsonl").write_text(line("a", messages=HELLO))
    Path("schema.json").write_text(json.dumps({"properties": properties}))
    with answering(json.dumps(answer)):
        command(*LINES, "--schema", "schema.json", "-o", output)
    if output.endswith(".csv"):
        return next(csv.DictReader(Path(output).read_text("utf-8-sig").splitlines()))
    return pq.read_table(output).to_pylist()[0]


@pytest.mark.parametrize(
    ("declared", "value", "in_parquet", "in_csv"),
    [
        ({"type": "integer"}, 10**20, None, str(10**20)),
        ({"type": "integer"}, 2.5, None, "2.5"),
        ({"type": "integer"}, 2.0, 2, "2.0"),
        ({"type": "array", "items": {"type": "string"}}, "abc", None, "abc"),
        ({"type": "array", "items": {"type": "integer"}}, [2.5], None, "[2.5]"),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "12.50", '"12.50"', "12.50"),
        ({}, "\ud83d", r'"\ud83d"', "?"),
    ],
    ids=["long", "fraction", "whole", "no list", "listed fraction", "decimal", "half an emoji"],
)
def test_csv_holds_any_value_and_parquet_none_that_its_type_would_change(command, declared, value, in_parquet, in_csv):
    rows = (tabled(command, {"a": declared}, {"a": value}, output) for output in ("out.parquet", "out.csv"))
    assert [row["a"] for row in rows] == [in_parquet, in_csv]


@pytest.mark.parametrize("properties", [[], {"a": {"type": 1}}])
def test_a_malformed_schema_is_refused_before_the_model_loads(command, properties):
    Path("in.jsonl").write_text(line("a", messages=HELLO))
    Path("schema.json").write_text(json.dumps({"properties": properties}))
    assert "not a JSON schema" in command(*LINES, "--schema", "schema.json", "-o", "out.csv", status=1)
    assert not command.loads


def test_a_prefixed_field_does_not_take_the_name_of_another_and_case_makes_no_new_name(command):
    answer = {"text": "1", "answer_text": "2", "Error": "3"}
    row = tabled(command, {name: {"type": "string"} for name in answer}, answer, "out.parquet")
    assert (row["answer_answer_text"], row["answer_text"], row["answer_Error"]) == ("1", "2", "3")


@pytest.mark.parametrize("text", ["=A1", "+1+A1", "-1+A1", "@SUM(A1)", "\t=A1", "\r=A1", " =A1", "\uff1dA1"])
def test_a_cell_is_never_a_formula(command, text):
    Path("in.jsonl").write_text(line(text, messages=HELLO))
    Path("schema.json").write_text(json.dumps({"properties": {text: {"type": "string"}}}))
    with answering(json.dumps({text: text})):
        command(*LINES, "--schema", "schema.json", "-o", "out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert row["custom_id"] == row[f"'{text}"] == f"'{text}"
