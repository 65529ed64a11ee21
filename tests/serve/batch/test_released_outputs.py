"""The releases' own commands wrote the files in released/, for all but the last line and the last page."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.pages import read_records
from testbed.standins import picture
from tests.serve.batch.jobs import FILES, PAGES, answers, texts

RELEASED = Path(__file__).with_name("released")
WRITTEN_IN = "/tmp/scans"


@pytest.mark.parametrize("name", ["results_1.jsonl", "results_2.jsonl"])
def test_the_results_of_lines_resume(command, name):
    output = Path(shutil.copy(RELEASED / name, "out.jsonl"))
    picture(0, 112, 112).save("scan.png")
    answered = [result for result in read_records(output) if result["response"]]
    told = command("demo", "-i", str(RELEASED / "requests.jsonl"), "-o", "out.jsonl", "--allowed-local-media-path", ".")
    assert "4 lines answered, with 0 errors" in told and ("Not checked for changes: 2" in told) == ("1" in name)
    assert len(command.requests) == 2 and read_records(output)[:2] == answered and len(read_records(output)) == 4


@pytest.mark.parametrize("name", ["pages.jsonl", "pages.parquet"])
def test_the_records_of_pages_resume(command, tmp_path, name):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    Path("pages.jsonl").write_text(Path("pages.jsonl").read_text().replace(WRITTEN_IN, str(tmp_path)))
    for part in Path("pages.parquet").iterdir():
        table = pq.read_table(part)
        moved = pa.array(source.replace(WRITTEN_IN, str(tmp_path)) for source in table["source"].to_pylist())
        pq.write_table(table.set_column(0, "source", moved), part)
    Path("pages.parquet/part-00000002-0000.parquet").touch()  # as a release left it after SIGTERM

    assert "3 pages answered, with 1 error" in command(*FILES, "-o", name) and len(command.requests) == 1
    found = texts(name)
    assert "damaged" in found.pop(("in/broken.pdf", None)) and found == answers("in/a.pdf", PAGES[:3])
    if name == "pages.parquet":
        assert len({pq.read_schema(part) for part in Path(name).iterdir()}) == 1


@pytest.mark.parametrize(
    "ending",
    [{"finish_reason": "repetition"}, {"finish_reason": None, "text": None, "error": "The renderer was killed."}],
)
def test_a_page_that_a_release_cut_as_a_loop_or_lost_to_an_outage_is_asked_again(command, tmp_path, ending):
    shutil.copytree(RELEASED / "in", "in")
    moved = (RELEASED / "pages.jsonl").read_text().replace(WRITTEN_IN, str(tmp_path))
    [record] = (each for each in map(json.loads, moved.splitlines()) if each["page"] == 1)
    Path("out.jsonl").write_text(json.dumps(record | ending) + "\n")
    assert "3 pages answered" in command(*FILES, "-o", "out.jsonl") and len(command.requests) == 3
