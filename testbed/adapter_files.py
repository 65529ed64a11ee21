"""LoRA adapters in PEFT's format that take no time to make, for the tests and benchmarks of the service."""

import itertools
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.demo.drawings import COLOURS

# Each is another renaming of the colours, and none leaves a colour its own name.
RENAMINGS = [
    dict(zip(COLOURS, names, strict=True))
    for names in itertools.permutations(COLOURS)
    if all(map(str.__ne__, COLOURS, names))
]


def write_adapter(folder, factors, **config):
    """`factors` holds A and B by module. The scale is 1. Files that are in the folder are overwritten."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        f"base_model.model.{module}.lora_{name}.weight": factor.contiguous().clone()
        for module, pair in factors.items()
        for name, factor in zip("AB", pair, strict=True)
    }
    rank = len(next(iter(factors.values()))[0])
    save_file(tensors, folder / "adapter_model.safetensors")
    values = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(factors), **config}
    (folder / "adapter_config.json").write_text(json.dumps(values))
    return folder


def random_adapter(folder, checkpoint, seed, rank=4):
    """One that changes both the decoder and the vision tower of a Qwen2.5-VL checkpoint."""
    config, generator = json.loads(Path(checkpoint, "config.json").read_text()), torch.Generator().manual_seed(seed)
    widths = {
        "model.layers.0.self_attn.o_proj": config["hidden_size"],
        "visual.blocks.0.attn.proj": config["vision_config"]["hidden_size"],
    }
    factors = {
        module: [torch.randn(shape, generator=generator) / shape[1] ** 0.5 for shape in ((rank, width), (width, rank))]
        for module, width in widths.items()
    }
    return write_adapter(folder, factors)


def renaming_adapter(folder, renaming):
    """Makes the demo model say `renaming[colour]` for each colour, by moving those words' rows in its head."""
    head = load_file(DEMO_FOLDER / "model.safetensors")["lm_head.weight"].float()
    tokenizer = Tokenizer.from_file(str(DEMO_FOLDER / "tokenizer.json"))
    old, new = ([tokenizer.encode(f" {word}").ids[0] for word in words] for words in (renaming, renaming.values()))
    return write_adapter(folder, {"lm_head": (head[old] - head[new], torch.eye(len(head))[:, new])})
