"""A tiny Qwen3.5 in the layouts of Qwen's own FP8 and GPTQ releases."""

import re

from safetensors.torch import load_file

from testbed.standins import quantizers, qwen3_moe
from testbed.standins.quantized import with_modules
from testbed.standins.qwen3_5 import EXPERTS

_MODULES = {
    "fp8": r"(model\.language_model|mtp)\.layers\..*\.(\w+_proj|in_proj_qkv|in_proj_z)",
    "gptq": r"model\.language_model\.layers\.\d+\.mlp\.(experts\.\d+\.)?\w+_proj",
}


def quantized_as_published(base, folder, method):
    """Two checkpoints under `folder`: the quantised one, and one with the plain weights that it stands for."""
    tensors = load_file(base / "model.safetensors")
    fused = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
    modules = {name.removesuffix(".weight"): each for name, each in tensors.items()} | qwen3_moe.matrices_of(fused)
    chosen = {name: each for name, each in modules.items() if re.fullmatch(_MODULES[method], name)}
    config, stored, dense = _block_fp8(chosen) if method == "fp8" else qwen3_moe.four_bits("gptq", chosen)
    routed = {name: dense.pop(name) for name in list(dense) if ".experts." in name}
    replaced = qwen3_moe.fuse(routed, experts=EXPERTS["num_experts"])
    plain = {f"{name}.weight": each for name, each in dense.items()} | replaced
    return (
        with_modules(base, folder / "stored", {*chosen, *replaced}, stored, config),
        with_modules(base, folder / "plain", (), plain),
    )


def _block_fp8(matrices, block=32):
    """With scales in bfloat16."""
    config, stored, dense = quantizers.block_fp8(matrices, (block, block))
    for name in matrices:
        scales = stored[f"{name}.weight_scale_inv"] = stored[f"{name}.weight_scale_inv"].bfloat16()
        dense[name] = stored[f"{name}.weight"].float() * scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
    return config, stored, dense
