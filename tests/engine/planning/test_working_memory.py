"""The planned peaks, against the tensors that the GPU's code path really holds at once."""

import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from testbed.harness import Harness
from tests.engine.worker.fake_cuda import FakeCopier, without_a_driver
from vl_engine.checkpoints.loader import load_model
from vl_engine.layers.parallel import TensorParallelGroup, TensorParallelRank
from vl_engine.models.registry import family_of, parse_config
from vl_engine.planning.working_memory import scoring_bytes
from vl_engine.protocol.step import ScoredTokens
from vl_kernels import select_kernels

# The 7B's widths. Every block and every layer has the same peak, so two of each will do.
TEXT = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4, "intermediate_size": 18944}
VISION = {"depth": 2, "hidden_size": 1280, "fullatt_block_indexes": [1]}
QWEN3_VISION = {"depth": 2, "deepstack_visual_indexes": [0]}  # the 8B's widths


class LiveBytes(TorchDispatchMode):
    """The most bytes that the device's tensors made under it hold at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda and id(leaf.untyped_storage()) not in given:
                self._sizes[leaf.untyped_storage()] = leaf.untyped_storage().nbytes()
        self.peak = max(self.peak, self.held)
        return result

    @property
    def held(self):
        return sum(self._sizes.values())


@pytest.mark.parametrize(
    ("model_type", "ranks", "frames", "side"),
    [
        ("qwen2_5_vl", 1, 1, 128),  # the largest image: 65,536 patches
        ("qwen2_5_vl", 1, 1, 52),  # about 1080p
        ("qwen2_5_vl", 1, 1, 32),  # less than one chunk of rows
        ("qwen2_5_vl", 1, 16, 32),
        ("qwen2_5_vl", 4, 1, 128),
        ("qwen2_vl", 1, 1, 128),
        ("qwen2_vl", 1, 1, 52),
        ("qwen3_vl", 1, 1, 128),
        ("qwen3_vl", 1, 1, 45),
        ("qwen3_vl", 1, 16, 24),
        ("qwen3_vl", 4, 1, 128),
    ],
)
def test_the_vits_planned_peak_is_at_least_its_traced_peak_and_within_a_tenth_of_it(
    monkeypatch, model_type, ranks, frames, side
):
    without_a_driver(monkeypatch)
    sums = []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda x: sums.append(x.numel()))
    vit = QWEN3_VISION if model_type == "qwen3_vl" else VISION
    config = parse_config({"model_type": model_type, "num_hidden_layers": 2, **TEXT, "vision_config": vit})
    checkpoint = SimpleNamespace(config=config, pixels=family_of(config).parse_pixel_config({}, {}))
    group, patches = TensorParallelGroup(TensorParallelRank(0, ranks, True)), max(frames // 2, 1) * side**2 * 4
    with FakeTensorMode():
        copier = FakeCopier()
        kernels_for = partial(select_kernels, copier.device)
        vision = load_model(checkpoint, copier, torch.bfloat16, kernels_for, group, dummy=True, vision_only=True).vision
        clip = torch.empty((frames, *[side * config.vision.token_side] * 2, 3), dtype=torch.uint8)
        with LiveBytes() as traced:
            vision([clip], checkpoint.pixels)
    planned = vision.peak_bytes(patches, torch.bfloat16)
    print(f"planned {planned / 1e6:.1f} MB, traced {traced.peak / 1e6:.1f} MB")
    assert traced.peak <= planned <= 1.1 * traced.peak
    assert sums == (vision.all_reduce_sizes(patches, range(2)) if ranks > 1 else [])


@pytest.mark.parametrize("max_seqs", [4, 256])
def test_scoring_a_prompt_stays_within_its_plan(tiny_checkpoint, monkeypatch, max_seqs):
    without_a_driver(monkeypatch)
    with FakeTensorMode():
        options = {"load_format": "dummy", "dtype": "bfloat16", "max_num_batched_tokens": 600}
        harness = Harness(tiny_checkpoint, copier=FakeCopier(), max_num_seqs=max_seqs, **options)
        tokens = np.arange(harness.limits.step_tokens)
        with LiveBytes() as traced:
            hidden = torch.empty((len(tokens), harness.model.config.width), dtype=torch.bfloat16, device="cuda:0")
            inputs = SimpleNamespace(logits_indices=tokens[-1:], adapter_slots=None)
            harness.worker.model_runner._score(hidden, ScoredTokens(tokens, tokens, 20), inputs)
    assert hidden.nbytes < traced.peak <= scoring_bytes(harness.model, harness.limits)
