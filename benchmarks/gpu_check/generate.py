"""The speed of transformers' `generate` on the same shape and workloads, with random weights."""

import statistics
import tempfile
import time

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.gpu_check.sizes import PATCH_SIZE, Batch, Size
from benchmarks.gpu_check.stage import Results
from vl_engine.models.qwen.config import TEMPORAL_PATCH_SIZE


def run(size: Size) -> Results:
    with tempfile.TemporaryDirectory() as scratch:
        config = AutoConfig.from_pretrained(size.write_checkpoint(scratch))
    with torch.device(size.device):
        model = AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, size.model.dtype)).eval()

    def seconds(inputs: dict[str, torch.Tensor], output: int) -> float:
        started = time.perf_counter()
        inputs = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
        on_device = {name: tensor.to(size.device) for name, tensor in inputs.items()}
        tokens = model.generate(**on_device, max_new_tokens=output, do_sample=False, eos_token_id=None).cpu()
        assert tokens.shape[1] == inputs["input_ids"].shape[1] + output
        return time.perf_counter() - started

    single = _text(size.single)
    seconds(single, size.single.output)  # an attention backend may plan anew for each length
    per_token = (seconds(single, size.single.output) - seconds(single, 1)) / (size.single.output - 1)
    yield "time_per_token", {"seconds": per_token}

    # From the processor's output, so its normalising and cutting into patches are not timed, though the engine's are.
    placeholders = [config.image_token_id] * (size.patches // 4)
    input_ids = torch.tensor([[config.vision_start_token_id, *placeholders, config.vision_end_token_id]])
    image = {
        "input_ids": input_ids,
        "mm_token_type_ids": (input_ids == config.image_token_id).int(),
        "pixel_values": torch.randn(size.patches, 3 * TEMPORAL_PATCH_SIZE * PATCH_SIZE**2),
        "image_grid_thw": torch.tensor([[1, *size.image]]),
    }
    yield "image_first_token", {"seconds": statistics.median([seconds(image, 1) for _ in range(4)][1:])}

    batch = size.short_batch
    yield "short_batch", {"seconds": min(seconds(_text(batch), batch.output) for _ in range(2)), **batch._asdict()}


def _text(batch: Batch) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(256, (batch.requests, batch.prompt))}
