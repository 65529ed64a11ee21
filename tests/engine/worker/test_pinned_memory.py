"""torch keeps every pinned buffer, rounded up to a power of two, so pixels must not ask for buffers of their size."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from testbed.harness import Harness
from tests.engine.worker.fake_cuda import FakeCopier, without_a_driver
from vl_engine.layers.device import HostDeviceCopier


def test_the_encoder_pins_nothing_above_a_mebibyte_whatever_the_clips(tiny_checkpoint, monkeypatch):
    without_a_driver(monkeypatch)
    with FakeTensorMode():
        copier = FakeCopier()
        model = Harness(tiny_checkpoint, copier=copier, load_format="dummy", dtype="bfloat16").model
        clips = [torch.empty(shape, dtype=torch.uint8) for shape in ((1, 784, 896, 3), (8, 280, 280, 3))]
        model.vision.embed(clips, model.pixels)
    assert max(each.nbytes for each in copier.pinned) <= 2**20


def test_clips_arrive_whole_across_the_pieces(monkeypatch):
    copier = HostDeviceCopier(torch.device("cpu"))
    copier._on_gpu = True
    monkeypatch.setattr(copier, "host_buffer", lambda size: (torch.empty(size, dtype=torch.uint8), None))
    clips = [torch.randint(256, (frames, side, 301, 3), dtype=torch.uint8) for frames, side in ((1, 7), (9, 300))]
    for given in clips, clips[1:]:
        sent = copier.upload_pixels(given)
        assert len(sent) == len(given) and all(map(torch.equal, sent, given))
