"""Mixtures of experts: the kernels at the 30B's shapes, a tiny model against transformers, and the 30B in FP8."""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_check import qwen3
from benchmarks.gpu_check.engine import time_per_step
from benchmarks.gpu_check.probed_llm import ProbedLLM
from benchmarks.gpu_check.quantized_engine import FP8_BLOCK
from benchmarks.gpu_check.self_test import start_report
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results, independently
from benchmarks.gpu_check.timing import device_seconds
from testbed.standins import tiny_qwen3
from testbed.standins.qwen3_moe import tiny_qwen3_moe
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes
from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.planning.floors import decode_seconds
from vl_engine.planning.gpus import GPUS
from vl_kernels import WeightFormat, select_kernels
from vl_kernels.selection.candidates import KernelTarget
from vl_kernels.selection.comparison import RandomInputs
from vl_kernels.selection.expert_cases import random_expert
from vl_kernels.selection.table import OPERATIONS

FORMATS = WeightFormat("fp8", 128), WeightFormat("int4", 128)
QWEN3_30B = qwen3.Qwen3Shapes(
    qwen3.QWEN3_8B.text
    | {"num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 4, "intermediate_size": 6144}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    qwen3.QWEN3_8B.vision,
)
_TOY = qwen3.Qwen3Shapes({"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}, {})


def run(size: Size) -> Results:
    shapes = QWEN3_30B if size.device == "cuda" else _TOY
    folder = tiny_qwen3(tempfile.mkdtemp(), dtype="bfloat16", weights=False, **shapes._asdict())
    # In bfloat16, rounding would give some tokens of so small a model other experts.
    parity = qwen3.check_parity(str(tiny_qwen3_moe(Path(tempfile.mkdtemp(), "tiny"))), size, ("float32",))
    yield from independently(kernels=_kernels(folder, size), parity=parity, full_size=_full_size(folder, size))


def _kernels(folder: Path, size: Size) -> Results:
    """One layer by each candidate, which must first pass the self-test's cases. The routing is even."""
    shapes = kernel_shapes(VisionLanguageModel(Checkpoint(str(folder)).config, TensorParallelRank()))
    sizes = dataclasses.replace(shapes.experts, formats=FORMATS)
    device, dtype, operation = (
        torch.device(size.device),
        getattr(torch, size.model.dtype),
        OPERATIONS["prepare_experts"],
    )
    target, random = (
        KernelTarget(device, dtype, dataclasses.replace(shapes, experts=sizes)),
        RandomInputs(dtype, device),
    )
    checks = [case.check_against(operation.reference.load(), target) for case in operation.cases(target)]
    x, logits = random.normal(size.chunk, shapes.hidden_size), random.normal(size.chunk, sizes.count)
    route = partial(select_kernels(device, dtype).route, slots=None, chosen=sizes.chosen, held=range(sizes.count))
    for candidate in (each for each in operation.candidates_for(target) if not each.unavailable):
        yield f"{candidate.name}/cases", {"max_error": max(check(candidate.load(), 2) for check in checks)}
        for weight_format in None, *FORMATS:
            expert = random_expert(weight_format, shapes.hidden_size, sizes.inner, random)
            layer = candidate.load()([expert] * sizes.count, sizes.count)
            seconds = {
                tokens: device_seconds(partial(layer, x[:tokens], route(logits[:tokens])), size.device)
                for tokens in (1, *size.step_batches, size.chunk // 4, size.chunk)
            }
            yield f"{candidate.name}/{weight_format or 'unquantised'}", {"seconds_by_tokens": seconds}


def _full_size(folder: Path, size: Size) -> Results:
    """The tokens are sampled, so that the requests of a batch choose different experts."""
    settings = {"max_model_len": size.model.max_positions, "max_num_seqs": size.step_batches[-1], **FP8_BLOCK}
    with ProbedLLM(folder, size, load_format="dummy", enable_speculation=False, **settings) as llm:
        yield "30b_fp8/start", start_report(llm)
        for batch in 1, *size.step_batches:
            seconds = time_per_step(llm, size.single._replace(requests=batch), temperature=1.0)
            floor = decode_seconds(llm._engine.checkpoint.config, GPUS["h100"], 1, batch)
            yield f"30b_fp8/step_at_batch_{batch}", {"seconds": seconds, "h100_floor": floor}
