"""LoRA: the kernels' self-test, a mixed batch against PEFT, and the kernels' times beside the base's product."""

import dataclasses
import tempfile
from contextlib import closing
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results, independently
from benchmarks.gpu_check.timing import device_seconds
from testbed.harness import Harness, greedy, logprob_gap, user
from testbed.standins import Oracle, cached, picture, tiny
from testbed.standins.adapters import DECODER, adapted
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes, plain_model
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.lora.store import AdapterStore
from vl_engine.worker.graphs import capture_for
from vl_engine.worker.self_test import graph_errors
from vl_kernels import LoraRows, self_test
from vl_kernels.selection.comparison import RandomInputs
from vl_kernels.selection.lora_cases import random_stack

ADAPTERS, RANK = 8, 16


def run(size: Size) -> Results:
    model = plain_model(Checkpoint(str(size.write_checkpoint(tempfile.mkdtemp()))).config)
    yield from independently(kernels=_kernels(model, size), parity=_parity(torch.device(size.device)))


def _kernels(model: VisionLanguageModel, size: Size) -> Results:
    device, dtype = torch.device(size.device), getattr(torch, size.model.dtype)
    kernels, report = self_test(device, dtype, dataclasses.replace(kernel_shapes(model), adapters=True))
    tuned = device.type != "cuda" or report.chosen["add_lora"] != "reference"
    yield "self_test", {"ok": tuned and not report.failures, "report": report.lines()}
    random = RandomInputs(dtype, device)
    for layout in (layer.lora_layout(on_gpu=True) for layer in model.decoder.lora_layers()[:4]):
        stack = random_stack(layout.inputs, tuple(layout.widths), (RANK,) * ADAPTERS, random)
        weight, seconds = random.normal(sum(layout.widths), layout.inputs), {}
        for tokens in 1, 64, size.chunk:
            x, rows = random.normal(tokens, layout.inputs), LoraRows.of(torch.arange(tokens, device=device) % ADAPTERS)
            products = partial(F.linear, x, weight), partial(kernels.add_lora, F.linear(x, weight), x, stack, rows)
            seconds[tokens] = {
                name: device_seconds(each, size.device) for name, each in zip(("base", "lora"), products, strict=True)
            }
        yield layout.projections[0].name.rpartition(".")[2], {"seconds_by_tokens": seconds}


def _parity(device: torch.device) -> Results:
    """In float32, and in graphs where the device has them. Two adapters take turns in one slot beside the base."""
    folder, messages = cached(tiny), [user(picture(1, 140, 84), "What is this?")]
    harness = Harness(
        folder, copier=HostDeviceCopier(device), capture=capture_for(device), enable_lora=True, max_loras=1
    )
    if harness.worker.model_runner.graphs:
        error = max(graph_errors(harness.worker).values())
        yield "graphs", {"ok": error < 1e-4, "max_error": error}
    base, asked = Oracle(folder), {}
    with closing(AdapterStore(harness.checkpoint, harness.settings)) as store:
        for name, modules in ("base", None), ("decoder", DECODER), ("all_linear", "all-linear"):
            saved = tempfile.mkdtemp()
            oracle = adapted(base, saved, target_modules=modules) if modules else base
            prompt = harness.prompt(messages, store.add(name, saved) if modules else None)
            asked[name] = harness.submit(prompt, greedy(4))[0], oracle.answer(messages, 4, ignore_eos=True)
        harness.finish()
    for name, (answer, reference) in asked.items():
        gap = logprob_gap(answer, reference)
        yield name, {"ok": answer.token_ids == reference.token_ids and gap < 1e-3, "max_error": gap}
