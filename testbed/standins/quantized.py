"""Quantised stand-ins, from fixtures that the formats' own tools wrote. Running this module writes those again.

A fixture has the quantised modules' tensors, the tool's quantization_config, and a digest of each matrix as the tool
dequantises it. The digests stand for matrices that would be eight times the fixture's size.
"""

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path
from uuid import uuid4

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from testbed.standins import quantizers
from testbed.standins.checkpoints import cached, tiny
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import dequantized_tensors

FIXTURES = Path(__file__).with_name("quantized_fixtures")
DEMO = Path(__file__).parents[2] / "engine" / "vl_engine" / "demo" / "checkpoint"

_LAYER = ("model.layers.0.",)  # the other stays unquantised, though no list in the config says so
_CT = quantizers.compressed_tensors
# The tool, and the beginnings of the names of the modules that it gets. The tiny MLP has three groups of 64.
RECIPES = {
    "awq": (partial(quantizers.awq, group_size=64), (*_LAYER, "model.layers.1.self_attn.k", "visual.merger.mlp.2")),
    "gptq-4": (partial(quantizers.gptq, bits=4, group_size=32), _LAYER),
    "gptq-4-act-order": (partial(quantizers.gptq, bits=4, group_size=64, sym=False, desc_act=True), _LAYER),
    "gptq-8": (partial(quantizers.gptq, bits=8, group_size=128), _LAYER),  # a short last group, and one that ranks cut
    "gptq-8-act-order": (partial(quantizers.gptq, bits=8, group_size=32, desc_act=True), _LAYER),
    "w4a16": (partial(_CT, preset="W4A16", group_size=64), (*_LAYER, "lm_head")),
    "w4a16-asymmetric": (partial(_CT, preset="W4A16_ASYM", group_size=32), _LAYER),
    "w8a16": (partial(_CT, preset="W8A16", strategy="channel", group_size=None), (*_LAYER, "visual.blocks.0.")),
    "w8a8": (partial(_CT, preset="W8A8"), _LAYER),
    "fp8-static": (partial(_CT, preset="FP8"), _LAYER),
    "fp8-dynamic": (partial(_CT, preset="FP8_DYNAMIC"), (*_LAYER, "visual.blocks.1.")),
    "fp8-block": (partial(quantizers.block_fp8, block=(32, 64)), _LAYER),
}


def quantized(folder, name):
    """The tiny stand-in in one of the `RECIPES`, or for "demo-awq" the demo. Also returns the digests, by module."""
    with safe_open(FIXTURES / f"{name}.safetensors", "pt") as file:
        config, digests = (json.loads(file.metadata()[key]) for key in ("config", "digests"))
    base = DEMO if name == "demo-awq" else cached(tiny)
    return with_modules(base, folder, digests, load_file(FIXTURES / f"{name}.safetensors"), config), digests


def as_the_tool_dequantizes(folder, digests):
    """The tiny stand-in with the tool's matrices, for transformers. They are read by the engine, and must be exact."""
    tensors = dequantized_tensors(Checkpoint(str(folder)), lambda _: torch.float32)
    assert {name: digest(tensors[f"{name}.weight"]) for name in digests} == digests
    return with_modules(
        cached(tiny), f"{folder}-{uuid4()}", (), {f"{name}.weight": tensors[f"{name}.weight"] for name in digests}
    )


def with_key_biases(base, folder, pairs, size):
    """Plants a bias of length `size`, in a random direction, in some rotary pairs of every key head."""
    half, generator = Checkpoint(str(base)).config.head_dim // 2, torch.Generator().manual_seed(0)
    tensors = load_file(base / "model.safetensors")
    biases = {name: each.clone() for name, each in sorted(tensors.items()) if name.endswith("k_proj.bias")}
    for channels in (bias.view(-1, 2, half) for bias in biases.values()):
        angles = 2 * torch.pi * torch.rand(len(channels), len(pairs), generator=generator)
        channels[:, :, pairs] = (size * torch.stack([angles.cos(), angles.sin()], dim=1)).to(channels.dtype)
    return with_modules(base, folder, (), biases)


def with_modules(base, folder, modules, tensors, quantization_config=None):
    """A copy of a checkpoint in which `tensors` take the place of these modules' weights."""
    folder = Path(shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors")))
    kept = load_file(base / "model.safetensors")
    kept = {name: tensor for name, tensor in kept.items() if name.removesuffix(".weight") not in modules}
    save_file({name: each.contiguous() for name, each in (kept | tensors).items()}, folder / "model.safetensors")
    if quantization_config:
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def matrices(base, beginnings):
    """By module."""
    tensors = sorted(load_file(base / "model.safetensors").items())
    return {
        name.removesuffix(".weight"): each for name, each in tensors if each.ndim == 2 and name.startswith(beginnings)
    }


def digest(matrix):
    assert matrix.dtype == torch.float32
    return hashlib.sha256((matrix + 0.0).contiguous().numpy().tobytes()).hexdigest()  # the sum turns -0.0 into 0.0


def _write_fixture(name, tool, weights):
    config, tensors, dense = tool(weights)
    metadata = {"config": json.dumps(config), "digests": json.dumps({key: digest(each) for key, each in dense.items()})}
    save_file({key: each.contiguous() for key, each in tensors.items()}, FIXTURES / f"{name}.safetensors", metadata)


def _uneven(matrix):
    """Gives each run of 32 weights a magnitude of its own, so that a scale from the wrong group shows."""
    shape, generator = (len(matrix), -(-matrix.shape[1] // 32)), torch.Generator().manual_seed(0)
    return matrix * (0.4 + torch.rand(shape, generator=generator)).repeat_interleave(32, 1)[:, : matrix.shape[1]]


if __name__ == "__main__":
    FIXTURES.mkdir(exist_ok=True)
    with torch.no_grad():
        for recipe, (write, chosen) in RECIPES.items():
            _write_fixture(recipe, write, {key: _uneven(each) for key, each in matrices(cached(tiny), chosen).items()})
        _write_fixture("demo-awq", partial(quantizers.awq, group_size=128), matrices(DEMO, "model.layers."))
