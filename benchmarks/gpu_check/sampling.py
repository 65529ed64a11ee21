"""Seeded sampling at the 7B's vocabulary: the tokens against the reference kernels' on the CPU, and a step's time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_check.sizes import QWEN_7B_SAMPLING, Size
from benchmarks.gpu_check.stage import Results
from benchmarks.gpu_check.timing import device_seconds
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.sampling_params import SamplingParams, resolve
from vl_engine.worker.sampling.sampler import Sampler
from vl_kernels import select_kernels
from vl_kernels.sampling import REFERENCE_SAMPLING_KERNELS

OPTIONS: dict[str, dict[str, Any]] = {
    "default_penalty": {name: value for name, value in QWEN_7B_SAMPLING.items() if name != "do_sample"},
    "temperature": {"temperature": 0.7},
    "top_p": {"top_p": 0.9},
    "top_k": {"top_k": 50},
    "min_p": {"min_p": 0.05},
    "all": {"temperature": 0.8, "top_p": 0.95, "top_k": 200, "min_p": 0.01, "repetition_penalty": 1.05},
}
STEPS = 2  # the second reads the history that the first wrote
SPREADS = (3.0, 1.0, 6.0)  # of a row's logits: from a few likely tokens to most of the vocabulary


@dataclass
class _SeededSequence:
    seq_id: int
    params: SamplingParams
    seed: int
    tokens: list[int]
    prompt_len: int
    end_ids: frozenset[int] = frozenset()
    matcher: None = None


def run(size: Size) -> Results:
    vocab, generator = size.model.vocab_size, torch.Generator().manual_seed(0)
    for rows in size.sampling_rows:
        spreads = torch.tensor(SPREADS).repeat(rows)[:rows, None]
        logits = (torch.randn(rows, vocab, generator=generator) * spreads).to(getattr(torch, size.model.dtype))
        # Each prompt has its row's likeliest token, so that a penalty changes the answer.
        prompts = torch.randint(vocab, (rows, size.chunk), generator=generator)
        prompts[:, 0] = logits.argmax(-1)
        for name, options in OPTIONS.items():
            params = resolve(SamplingParams(**options), {}, vocab, room=STEPS)
            yield f"{name}_{rows}", _check(logits, prompts.tolist(), params, size)


@torch.inference_mode()
def _check(logits: torch.Tensor, prompts: list[list[int]], params: SamplingParams, size: Size) -> dict[str, Any]:
    (rows, vocab), length, target = logits.shape, len(prompts[0]), torch.device(size.device)
    sizes = vocab, rows, size.model.max_positions
    ours = Sampler(select_kernels(target).sampling, HostDeviceCopier(target), *sizes)
    reference = Sampler(REFERENCE_SAMPLING_KERNELS, HostDeviceCopier(torch.device("cpu")), *sizes)
    sequences = [_SeededSequence(row, params, 1000 + row, prompt, length) for row, prompt in enumerate(prompts)]
    on_device, slots, different = logits.to(target), np.arange(rows), 0
    for step in range(STEPS):
        lengths = np.full(rows, length + step)
        expected = reference.sample(logits, sequences, slots, lengths).tokens
        different += int((ours.sample(on_device, sequences, slots, lengths).tokens.cpu() != expected).sum())
    seconds = device_seconds(lambda: ours.sample(on_device, sequences, slots, lengths), size.device)
    return {"ok": not different, "tokens": rows * STEPS, "different": different, "seconds": seconds}
