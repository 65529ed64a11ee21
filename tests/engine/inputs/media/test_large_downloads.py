"""A large download is held on disk, and reaches an engine as a small one does."""

import pickle
import tempfile
import tracemalloc

import pytest
import torch

from tests.engine.inputs.media.files import encoded, numbered_frames, png, quadrants, saved
from tests.engine.inputs.media.pdfs import tiff
from tests.engine.inputs.shorthand import builder, chat, image_part, media, user, video_part

SIZE = 17 * 2**20
FILES = {
    "image": (image_part, saved(quadrants(), "JPEG")),
    "image that needs repair": (image_part, png(1, 1, b"\0abc", zTXt=b"broken")),
    "video": (video_part, encoded(numbered_frames(4), rate=2) + b"\0\0\0\0free"),
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_on_disk_for_as_long_as_its_prompt_lasts(name, site, tmp_path, monkeypatch):
    (part, data), using = FILES[name], builder(allow_private_media_urls=True)
    expected = media(part(data)).source.load()
    site.files["/large"] = data.ljust(SIZE, b"\0")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tracemalloc.start()
    try:
        found = media(part(f"{site.url}/large"), using)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < SIZE / 2 and len(list(tmp_path.iterdir())) == 1
    sent = pickle.dumps(found.source)
    del found
    assert not list(tmp_path.iterdir())
    assert torch.equal(pickle.loads(sent).load(), expected)


def test_a_large_document_or_frame_is_read_too(site):
    site.files["/scan"] = tiff(quadrants(), quadrants()).ljust(SIZE, b"\0")
    site.files["/frame"] = saved(quadrants()).ljust(SIZE, b"\0")
    parts = image_part(f"{site.url}/scan"), image_part(f"{site.url}/scan", pages=2), {"video": [f"{site.url}/frame"]}
    found = chat(user(*parts), builder(allow_private_media_urls=True)).media
    assert [(each.page, len(each.source.load())) for each in found] == [(1, 1), (2, 1), (2, 1), (None, 2)]
