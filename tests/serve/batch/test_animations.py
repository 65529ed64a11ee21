"""In a batch job an animation is one video, or with `pages` a page for each chosen frame."""

import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.engine.inputs.media.files import frame_numbers, gif, numbered_frames
from tests.engine.inputs.shorthand import chat, default_builder, user
from vl_engine.config.settings import EngineSettings
from vl_serve.batch.pages import OpenFile
from vl_serve.batch.records import answer_schema
from vl_serve.batch.stages import WORK, render_pages, split_files

SETTINGS = EngineSettings(model="demo")


def on_one_engine(path, pages):
    file = OpenFile.of(path, SETTINGS)
    return [(page, file.part(page)) for page in file.pages(pages)]


def on_ray_data(path, pages):
    table = split_files(pa.table({"path": [path]}), "path", SETTINGS, pages)
    [batch] = render_pages(table, "path", SETTINGS, pages, default_builder().media.defaults.image, 8)
    return [(work.page, work.part()) for work in map(pickle.loads, batch[WORK].to_pylist())]


@pytest.mark.parametrize("run", [on_one_engine, on_ray_data])
@pytest.mark.parametrize(
    "pages, expected", [(None, [(1, 1, "video", [0, 1, 2, 3])]), ("2,4-", [(2, 4, "image", [1]), (4, 4, "image", [3])])]
)
def test_an_animation_is_a_video_unless_pages_are_chosen(run, pages, expected, tmp_path):
    (path := tmp_path / "bars.gif").write_bytes(gif(numbered_frames(4), 500))
    found = []
    for page, part in run(str(path), pages):
        [media] = chat(user(part)).media
        found.append((page.number, page.count, media.kind, frame_numbers(media.source.load())))
    assert found == expected


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_parts_whose_regions_have_no_time_are_read_with_those_that_have(names, tmp_path):
    region = {"kind": "point", "label": "cat", "coordinates": [1.0, 2.0]}
    new = pa.Table.from_pylist([{"regions": [region | {"time": 1.5}]}], answer_schema()).select(["regions"])
    assert new["regions"][0][0]["time"].as_py() == 1.5
    for name, table in zip(names, [pa.table({"regions": [[region]]}), new], strict=True):
        pq.write_table(table, tmp_path / f"{name}.parquet")
    assert [row["regions"][0]["label"] for row in pq.read_table(tmp_path).to_pylist()] == ["cat", "cat"]
