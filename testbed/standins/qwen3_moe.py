"""A tiny Qwen3-VL with experts, in each layout that such checkpoints have on disk."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from testbed.standins.checkpoints import cached, random_tensor
from testbed.standins.qwen3 import tiny_qwen3

EXPERTS, CHOSEN, INNER = 12, 3, 64  # with the width of 96, no matrix is square


def tiny_qwen3_moe(folder, *, text=()):
    """As transformers 5 saves it: fused, with the outputs first. Layer 1 has an ordinary MLP."""
    from transformers import Qwen3VLMoeConfig, Qwen3VLMoeForConditionalGeneration

    base = cached(tiny_qwen3)
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    raw = json.loads((base / "config.json").read_text())
    for part in raw, raw["text_config"], raw["vision_config"]:
        del part["model_type"]
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": INNER}
    raw["text_config"] |= sizes | {"mlp_only_layers": [1]} | dict(text)
    with torch.device("meta"):
        model = Qwen3VLMoeForConditionalGeneration(Qwen3VLMoeConfig(**raw))
    generator = torch.Generator().manual_seed(0)

    def random(name, shape):
        if ".experts." not in name:
            return random_tensor(name, shape, generator)
        return torch.stack([random_tensor(name, shape[1:], generator) for _ in range(shape[0])])

    model.load_state_dict({name: random(name, each.shape) for name, each in model.named_parameters()}, assign=True)
    generation = (base / "generation_config.json").read_bytes()
    model.save_pretrained(folder)
    Path(folder, "generation_config.json").write_bytes(generation)
    return Path(folder)


def rewritten(base, folder, change, quantization_config=None):
    """A copy whose experts are `change(the fused tensors)`. Each argument and result is by name."""
    folder = Path(shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors")))
    tensors = load_file(base / "model.safetensors")
    fused = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
    save_file(
        {name: each.contiguous() for name, each in (tensors | change(fused)).items()}, folder / "model.safetensors"
    )
    if quantization_config:
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def as_published(fused):
    return {name: each.mT for name, each in fused.items()}


def matrices_of(fused):
    """By module, as the experts are stored one by one."""
    matrices = {}
    for name, tensor in fused.items():
        layer, _, kind = name.rpartition(".")
        for index, matrix in enumerate(tensor):
            parts = {"down": matrix} if kind == "down_proj" else dict(zip(("gate", "up"), matrix.chunk(2), strict=True))
            matrices |= {f"{layer}.{index}.{part}_proj": each.clone() for part, each in parts.items()}
    return matrices


def one_by_one(fused):
    return {f"{name}.weight": each for name, each in matrices_of(fused).items()}


def fuse(matrices, suffix="", experts=EXPERTS):
    """The inverse of `matrices_of`, for the tensors whose names end in `suffix`."""
    fused = {}
    for layer in {name.partition(".experts.")[0] + ".experts" for name in matrices}:
        gate, up, down = (
            torch.stack([matrices[f"{layer}.{index}.{part}_proj{suffix}"] for index in range(experts)])
            for part in ("gate", "up", "down")
        )
        fused |= {f"{layer}.gate_up_proj": torch.cat([gate, up], 1), f"{layer}.down_proj": down}
    return fused


def fp8_as_published(tensors):
    """From block FP8 one by one."""
    scales = {f"{name}_scale_inv": each for name, each in fuse(tensors, ".weight_scale_inv").items()}
    return as_published(fuse(tensors, ".weight") | scales)


def four_bits(method, matrices, group_size=32, desc_act=False):
    """Rounds to the nearest code, and packs as AutoGPTQ or AutoAWQ does: their config, tensors and dense matrices.

    The fixtures of quantized.py, which those tools wrote, show that the engine reads these layouts as they do.
    """
    tensors, dense, generator = {}, {}, torch.Generator().manual_seed(0)
    orders = {}
    for name, matrix in matrices.items():
        inputs = matrix.shape[1]
        is_calibrated = ".experts.0." not in name  # an expert that got no token has no order to go by
        order = torch.randperm(inputs, generator=generator) if desc_act and is_calibrated else torch.arange(inputs)
        order = orders.setdefault(name.replace("up_proj", "gate_proj"), order)  # they have one input
        group_of, groups = order.argsort() // group_size, matrix[:, order].unflatten(1, (-1, group_size))
        scales = ((groups.amax(2) - groups.amin(2)) / 15).half()
        zeros = (-groups.amin(2) / scales).round().clamp(1, 15)
        codes = (matrix / scales[:, group_of] + zeros[:, group_of]).round().clamp(0, 15)
        dense[name] = (codes - zeros[:, group_of]) * scales[:, group_of]
        if method == "gptq":
            parts = {"qweight": _words(codes).t(), "qzeros": _words(zeros.t() - 1), "g_idx": group_of.int()}
            parts["bias"] = torch.zeros(len(matrix), dtype=torch.float16)
        else:
            parts = {"qweight": _words(codes.t(), _AWQ_ORDER), "qzeros": _words(zeros.t(), _AWQ_ORDER)}
        tensors |= {f"{name}.{part}": each for part, each in (parts | {"scales": scales.t()}).items()}
    return {"quant_method": method, "bits": 4, "group_size": group_size, "desc_act": desc_act}, tensors, dense


def packed_four_bits(matrices, group_size=32):
    """The same for compressed-tensors' W4A16, which is symmetric."""
    tensors, dense = {}, {}
    for name, matrix in matrices.items():
        groups = matrix.unflatten(1, (-1, group_size))
        scales = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
        codes = (groups / scales).round().clamp(-8, 7)
        dense[name] = (codes * scales).flatten(1)
        parts = {"packed": _words(codes.flatten(1) + 8), "scale": scales[..., 0], "shape": torch.tensor(matrix.shape)}
        tensors |= {f"{name}.weight_{part}": each for part, each in parts.items()}
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group_size, "symmetric": True}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": {"group_0": {"weights": weights}}}, tensors, dense


_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _words(codes, order=tuple(range(8))):
    nibbles = codes.long().unflatten(1, (-1, 8))[:, :, list(order)]
    return (nibbles << 4 * torch.arange(8)).sum(2).int()
