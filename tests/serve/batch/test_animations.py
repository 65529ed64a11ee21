"""In a batch job an animation is one video, or with `pages` a page for each chosen frame."""

import pyarrow as pa
import pytest

from tests.engine.inputs.media.files import frame_numbers, gif, numbered_frames
from tests.engine.inputs.shorthand import chat, default_builder, user
from vl_engine.config.settings import EngineSettings
from vl_engine.sampling_params import SamplingParams
from vl_serve.batch.documents import FileTask
from vl_serve.batch.question import Question
from vl_serve.batch.stages import WORK, render_pages, split_files, unpack

SETTINGS = EngineSettings(model="demo")


def on_one_engine(path, question):
    return FileTask(question, path).open()


def on_ray_data(path, question):
    table = split_files(pa.table({"path": [path]}), "path", question)
    [batch] = render_pages(table, "path", question, default_builder().media.defaults.image, 8)
    return list(map(unpack, batch[WORK].to_pylist()))


@pytest.mark.parametrize("run", [on_one_engine, on_ray_data])
@pytest.mark.parametrize(
    "pages, expected", [(None, [(1, 1, "video", [0, 1, 2, 3])]), ("2,4-", [(2, 4, "image", [1]), (4, 4, "image", [3])])]
)
def test_an_animation_is_a_video_unless_pages_are_chosen(run, pages, expected, tmp_path):
    (path := tmp_path / "bars.gif").write_bytes(gif(numbered_frames(4), 500))
    found = []
    for page in run(str(path), Question(SETTINGS, SamplingParams(), "", pages=pages)):
        [media] = chat(user(page.part())).media
        found.append((page.number, page.count, media.kind, frame_numbers(media.source.load())))
    assert found == expected
