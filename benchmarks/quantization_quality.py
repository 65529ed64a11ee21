"""How far each weight format and the 8-bit KV cache move SmolLM2's predictions: KL divergence, in float32 on a CPU.

The weights are quantised by the formats' own tools, which testbed/standins/quantizers.py says how to install.
"""

import argparse
import copy
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from testbed.harness import Harness, greedy, user
from testbed.standins import Oracle, cached, quantizers, smollm
from testbed.standins.quantized import matrices, with_key_biases, with_modules
from vl_engine.layers.attention import PagedAttention
from vl_engine.layers.forward_batch import ForwardBatch, MediaFeatures
from vl_kernels import PagedBatch

QUESTIONS = (
    "Explain why the sky is blue.",
    "Write a Python function that reverses a list.",
    "Tell me a short story about a lighthouse.",
    "How do I cook rice?",
    "What caused the First World War?",
    "Give me three tips for a job interview.",
    "Describe the water cycle.",
    "Write an email that asks for a day off.",
)
ANSWER_TOKENS = 96
# GPTQ is calibrated on the model's answers about these, with the damping that a small sample needs.
TOPICS = "bees chess taxes volcanoes jazz sleep Rome SQL tea gravity football vaccines poetry trains algebra Japan"
DAMPING = 0.1

_CT = quantizers.compressed_tensors
# SmolLM2's width of 576 is no multiple of 128.
TOOLS = {
    "awq": partial(quantizers.awq, group_size=64),
    "gptq-4": partial(quantizers.gptq, bits=4, group_size=64),
    "gptq-4-act-order": partial(quantizers.gptq, bits=4, group_size=64, desc_act=True),
    "gptq-8": partial(quantizers.gptq, bits=8, group_size=64),
    "w4a16": partial(_CT, preset="W4A16", group_size=64),
    "w8a16": partial(_CT, preset="W8A16", group_size=64),
    "w8a8": partial(_CT, preset="W8A8"),
    "fp8-static": partial(_CT, preset="FP8"),
    "fp8-dynamic": partial(_CT, preset="FP8_DYNAMIC"),
    "fp8-block": partial(quantizers.block_fp8, block=(64, 64)),
}
CASES = (*TOOLS, "fp8-at-load", "cache", "cache-with-biases")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization_quality", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the quantised checkpoints are written, or were")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    base = cached(smollm)
    original = Harness(base)
    answers = original.answer_all([[user(each)] for each in QUESTIONS], greedy(ANSWER_TOKENS, ignore_eos=False))
    texts = [(answer.prompt.token_ids + answer.token_ids[:-1], len(answer.token_ids)) for answer in answers]
    truth = logprobs(original, texts)
    print(f"{len(truth)} tokens of the model's own answers. Mean KL divergence in nats, and the same likeliest token:")

    def report(name: str, harness: Harness, truth: torch.Tensor = truth) -> None:
        ours = logprobs(harness, texts)
        divergence, same = (truth.exp() * (truth - ours)).sum(1).mean(), ours.argmax(1) == truth.argmax(1)
        print(f"{name:<48}{divergence:>10.5f}{same.float().mean():>8.1%}", flush=True)

    for case in args.cases:
        if case in TOOLS:
            report(case, Harness(written(base, args.folder / case, case)))
        elif case == "fp8-at-load":
            report(case, Harness(base, quantization="fp8"))
        else:
            folder = base if case == "cache" else args.folder / case
            if not folder.is_dir():
                with_key_biases(base, folder, pairs=[29, 31], size=100)
            exact = logprobs(Harness(folder), texts)
            report(f"{case}: int8", Harness(folder, kv_cache_dtype="int8"), exact)
            with mock.patch("vl_engine.layers.attention.key_ranges", no_ranges):
                report(f"{case}: int8, one scale for a head", Harness(folder, kv_cache_dtype="int8"), exact)
            for dtype in torch.bfloat16, torch.float8_e4m3fn:
                report(f"{case}: {dtype}", with_cache_rounded_to(dtype, Harness(folder)), exact)


def written(base: Path, folder: Path, case: str) -> Path:
    if not folder.is_dir():
        weights = matrices(base, "model.layers.")
        options = {"inputs": calibration(base, folder.parent), "damping": DAMPING} if "gptq" in case else {}
        config, tensors, _ = TOOLS[case](weights, **options)
        with_modules(base, folder, weights, tensors, config)
    return folder


def calibration(base: Path, folder: Path) -> dict[str, torch.Tensor]:
    """Each linear module's inputs, [tokens, inputs]. They are kept in the folder for the next case."""
    if not (kept := folder / "calibration.pt").exists():
        answers = Harness(base).answer_all([[user(f"Tell me about {each}.")] for each in TOPICS.split()], greedy(128))
        model, inputs = Oracle(base).model.model.language_model, defaultdict(list)
        for name, module in model.named_modules(prefix="model"):
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(
                    lambda _, given, name=name: inputs[name].append(given[0][0].bfloat16())
                )
        for answer in answers:
            model(torch.tensor([answer.prompt.token_ids + answer.token_ids]))
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({name: torch.cat(rows) for name, rows in inputs.items()}, kept)
    return torch.load(kept, mmap=True)


def logprobs(harness: Harness, texts: list[tuple[list[int], int]], media: MediaFeatures | None = None) -> torch.Tensor:
    """At the last positions of each text, over the whole vocabulary. Attention reads through the KV cache."""
    model, cache, rows = harness.model.decoder, harness.worker.model_runner.kv_cache, []
    for token_ids, wanted in texts:
        count, table = len(token_ids), torch.arange(cache.pages, dtype=torch.int32)[None]
        attention = PagedBatch(table, torch.tensor([count]), torch.tensor([0, count]), 0, count)
        places = torch.arange(count)
        hidden = model(
            ForwardBatch(torch.tensor(token_ids), places[:, None].repeat(1, 3), places, cache, attention, media)
        )
        rows.append(model.lm_head(hidden[-wanted:]).log_softmax(1))
    return torch.cat(rows)


def no_ranges(keys: torch.Tensor, _: object) -> torch.Tensor:
    return torch.stack([torch.zeros_like(keys[0]), torch.ones_like(keys[0])])


def with_cache_rounded_to(dtype: torch.dtype, harness: Harness) -> Harness:
    layers = [each for each in harness.model.decoder.modules() if isinstance(each, PagedAttention)]
    kernels = layers[0]._kernels

    def attend(q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, batch: PagedBatch) -> torch.Tensor:
        return kernels.paged_attention(q, keys.to(dtype).float(), values.to(dtype).float(), batch)

    for layer in layers:
        layer._kernels = copy.copy(kernels)
        layer._kernels.paged_attention = attend
    return harness


if __name__ == "__main__":
    main()
