"""The kernels for packed weights and the 8-bit KV cache: their self-test, their answers, and their times."""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results, independently
from benchmarks.gpu_check.timing import device_seconds
from testbed.harness import Harness, logprob_gap, user
from testbed.standins import Oracle, picture
from testbed.standins.quantized import as_the_tool_dequantizes, quantized
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.parallel import TensorParallelRank
from vl_kernels import ModelShapes, QuantizedMatrix, WeightFormat, self_test
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import RandomInputs
from vl_kernels.selection.quantized_cases import random_matrix
from vl_kernels.selection.table import OPERATIONS

FORMATS = WeightFormat("int4", 128), WeightFormat("int8", 128), WeightFormat("fp8", fp8_activations=True)
FP8_BLOCK = WeightFormat("fp8", 128, fp8_activations=True)  # apart, as fewer cards have `scaled_mm` for it


def run(size: Size) -> Results:
    config = Checkpoint(str(size.write_checkpoint(tempfile.mkdtemp()))).config
    plain = kernel_shapes(VisionLanguageModel(config, TensorParallelRank()))
    shapes = dataclasses.replace(plain, weight_formats=FORMATS, int8_kv_cache=True)
    target = KernelTarget(torch.device(size.device), getattr(torch, size.model.dtype), shapes)
    yield from independently(
        self_test=_self_test("self_test", target),
        block_self_test=_self_test("block_self_test", _with_format(target, FP8_BLOCK)),
        parity=_parity(size),
        times=_times(target, size),
    )


def _with_format(target: KernelTarget, weight_format: WeightFormat) -> KernelTarget:
    return dataclasses.replace(target, shapes=dataclasses.replace(target.shapes, weight_formats=(weight_format,)))


def _self_test(title: str, target: KernelTarget) -> Results:
    _, report = self_test(target.device, target.dtype, target.shapes)
    last_resorts = [
        name for name, chosen in report.chosen.items() if chosen == "reference" and target.platform == "cuda"
    ]
    yield title, {"ok": not report.failures and not last_resorts, "report": report.lines()}


def _parity(size: Size) -> Results:
    """In float32, with a prompt that is long enough for the scratch buffer."""
    messages = [user(picture(1, 140, 84), "What is this? " * 60)]
    for recipe in size.quantized_recipes:
        folder, digests = quantized(Path(tempfile.mkdtemp(), recipe), recipe)
        reference = Oracle(as_the_tool_dequantizes(folder, digests)).answer(messages, ignore_eos=True)
        answer = Harness(folder, copier=HostDeviceCopier(torch.device(size.device))).answer(messages)
        gap = logprob_gap(answer, reference)
        yield recipe, {"ok": answer.token_ids == reference.token_ids and gap < 1e-3, "max_error": gap}


def _times(target: KernelTarget, size: Size) -> Results:
    """Each backend on both sides of its crossover, beside the unquantised product."""
    random = RandomInputs(target.dtype, target.device)
    token_counts = 1, 16, 64, 128, 256, 512, size.chunk
    for layer, (outputs, inputs) in _matrices(target.shapes).items():
        rows = random.normal(max(token_counts), inputs)

        def times(product: object, rows: torch.Tensor = rows) -> dict[int, float]:
            return {count: device_seconds(partial(product, rows[:count]), size.device) for count in token_counts}

        yield (
            f"{layer}/unquantised",
            {"seconds_by_tokens": times(partial(F.linear, weight=random.normal(outputs, inputs)))},
        )
        for weight_format in (*FORMATS, FP8_BLOCK):
            matrix: QuantizedMatrix = random_matrix(weight_format, outputs, inputs, random)
            operation = OPERATIONS[f"{weight_format.kind}_linear"]
            candidates = list(operation.candidates_for(_with_format(target, weight_format)))
            for candidate in candidates:
                crossovers = [
                    each.options.get("fused_tokens") for each in candidates if each.backend == candidate.backend
                ]
                if not candidate.unavailable and _is_extreme(candidate.options.get("fused_tokens"), crossovers):
                    seconds = times(candidate.load()(matrix, None))
                    rate = weight_format.packed_bytes(outputs, inputs) / seconds[1]
                    name = f"{layer}/{weight_format}/{candidate.name}"
                    yield name, {"seconds_by_tokens": seconds, "bytes_per_s_at_one_token": rate}


def _is_extreme(crossover: int | None, crossovers: list[int]) -> bool:
    """The times of the candidates between the lowest crossover and the highest follow from those two's."""
    return crossover is None or crossover in (min(crossovers), max(crossovers))


def _matrices(shapes: ModelShapes) -> dict[str, tuple[int, int]]:
    width, inner = shapes.hidden_size, shapes.intermediate_size
    qkv = (shapes.heads + 2 * shapes.kv_heads) * shapes.head_dim
    return {"qkv": (qkv, width), "o": (width, width), "gate_up": (2 * inner, width), "down": (width, inner)}
