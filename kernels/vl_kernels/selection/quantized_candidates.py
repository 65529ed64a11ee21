"""The candidates for a product with quantised weights. A GPU has one for each crossover that is worth timing."""

import dataclasses

import torch
from torch.torch_version import TorchVersion

from vl_kernels.selection.candidates import KernelCandidate, KernelTarget, triton
from vl_kernels.shapes import FUSED_TOKENS_CHOICES

# The most rows that skip FP8 tensor cores. The first is used if none can be timed.
WEIGHT_ONLY_TOKENS_CHOICES = (64, 16, 128, 256)


def packed(target: KernelTarget) -> list[KernelCandidate]:
    found = list(triton("gpu.quantized_linear:PackedLinear")(target))
    if target.platform != "cuda" or found[0].unavailable:
        return found
    return _with_crossovers(found[0], FUSED_TOKENS_CHOICES)


def scaled_mm(target: KernelTarget) -> list[KernelCandidate]:
    if not rounds_activations(target):
        return []
    reason = _why_no_scaled_mm(target)
    candidate = KernelCandidate("scaled_mm", "vl_kernels.gpu.fp8_linear:prepare_quantized", True, unavailable=reason)
    return [candidate] if reason else _with_crossovers(candidate, WEIGHT_ONLY_TOKENS_CHOICES)


def rounds_activations(target: KernelTarget) -> bool:
    return target.platform == "cuda" and any(each.fp8_activations for each in target.shapes.weight_formats)


def has_scaled_mm(target: KernelTarget) -> bool:
    return rounds_activations(target) and not _why_no_scaled_mm(target)


def _why_no_scaled_mm(target: KernelTarget) -> str | None:
    capability = torch.cuda.get_device_capability(target.device)
    by_block = {bool(each.group_size) for each in target.shapes.weight_formats if each.fp8_activations}
    if target.dtype != torch.bfloat16 or capability < (8, 9):
        return "it needs bfloat16 and compute capability 8.9"
    if True in by_block and (capability[0] != 9 or TorchVersion(torch.version.cuda or "0") < "12.9"):
        return "scales by block need compute capability 9.0, and a torch built for CUDA 12.9 or later"
    # It zeroes its barrier on stream 0, outside a capture (pytorch #177651).
    if False in by_block and capability == (8, 9) and TorchVersion(torch.__version__) < "2.12":
        return "on compute capability 8.9, a CUDA graph that holds it hangs before torch 2.12"
    return None


def _with_crossovers(candidate: KernelCandidate, choices: tuple[int, ...]) -> list[KernelCandidate]:
    return [
        dataclasses.replace(candidate, name=f"{candidate.name}-{tokens}", options={"fused_tokens": tokens})
        for tokens in choices
    ]
