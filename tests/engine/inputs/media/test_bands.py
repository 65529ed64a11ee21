"""One picture's resize, spread over threads."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image

from vl_engine.inputs.media import bands
from vl_engine.inputs.media.pixels import resized
from vl_engine.protocol.request import Resize

SIZES = [  # from, to
    ((640, 360), (644, 364)),
    ((701, 503), (112, 84)),
    ((90, 130), (532, 756)),
    ((500, 300), (500, 280)),
    ((300, 500), (448, 500)),
    ((400, 900), (420, 84)),
    ((400, 900), (300, 700)),
    ((400, 900), (300, 699)),
    ((8, 2000), (28, 1400)),
]


@pytest.fixture(autouse=True)
def _many_threads(monkeypatch):
    monkeypatch.setattr(bands, "usable_cores", lambda: 7)
    monkeypatch.setattr(bands, "_THREAD_PIXELS", 2**10)


def in_one_piece(rgb, size, resample):
    if resample == "lanczos":
        return np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling.LANCZOS))
    frame = torch.from_numpy(rgb).permute(2, 0, 1)[None].contiguous()
    return torch.nn.functional.interpolate(frame, size[::-1], mode="bicubic", antialias=True)[0].permute(1, 2, 0)


@pytest.mark.parametrize("resample", ["bicubic", "lanczos"])
@pytest.mark.parametrize("channels", [3, 4])
def test_bands_give_the_bits_of_one_piece(resample, channels):
    for (width, height), size in SIZES:
        noise = np.random.default_rng(0).integers(256, size=(height, width, channels), dtype=np.uint8)
        expected = in_one_piece(np.ascontiguousarray(noise[..., :3]), size, resample)
        assert np.array_equal(resized(noise, Resize(size, resample)), expected), (width, height)


def test_the_bands_run_at_once_unless_another_picture_is_being_spread():
    picture, together, calls = np.zeros((140, 140, 3), np.uint8), threading.Barrier(7), []

    def alone(pixels, size):
        calls.append(size)
        return np.zeros((*size[::-1], 3), np.uint8)

    def in_step(pixels, size):
        together.wait(timeout=30)
        bands.resample_in_bands(alone, picture, (70, 70))
        return np.zeros((*size[::-1], 3), np.uint8)

    assert bands.resample_in_bands(in_step, picture, (70, 70)).shape == (70, 70, 3)
    assert calls == [(70, 70)] * 14
