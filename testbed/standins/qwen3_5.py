"""Qwen3.5 stand-ins with seeded random weights, under the names and shapes that transformers gives them.

With transformers' own initialisation most heads forget within a token or two, and every norm scales by 1, so a lost
state or a wrong norm could pass. Here the slowest heads remember hundreds of tokens, and every norm is perturbed.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path

from testbed.standins import vocabulary
from testbed.standins.checkpoints import BENCHMARK_ROWS, benchmark_tokenizer, cached, random_tensor, tiny_tokenizer
from testbed.standins.qwen3 import _ADDED_TOKENS, _TEMPLATE, _save

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


def cached_hybrid(**options):
    """The shared, read-only folder of `tiny_hybrid(**options)`."""
    return cached(tiny_hybrid, version=_VERSION, **options)


def tiny_hybrid(folder, *, experts=False, mtp=False, template=_TEMPLATE, text=(), vision=(), version=None, **options):
    """Layers 0, 1 and 3 are recurrent. Keys and values differ in width, so that a transposed state fails.

    `text` and `vision` replace keys of the two configs. With `mtp`, the file has that head too.
    """
    rope = {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}
    sizes = EXPERTS | {"shared_expert_intermediate_size": 128} if experts else {"intermediate_size": 256}
    text = {
        "num_hidden_layers": 5,
        "layer_types": [f"{kind}_attention" for kind in ("linear", "linear", "full", "linear", "full")],
        "hidden_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "max_position_embeddings": 4096,
        "rope_parameters": rope,
        **sizes,
        **dict(text),
    }
    encoder = {"depth": 2, "hidden_size": 48, "num_heads": 2, "intermediate_size": 104, "num_position_embeddings": 36}
    vision = encoder | dict(vision)
    return _save_hybrid(folder, tiny_tokenizer(), template, text, vision, mtp, min_pixels=64 * 64, **options)


def benchmark_hybrid(folder, reference_files):
    """The 4B's widths and tied head, with 4 decoder layers, 4 ViT blocks, and the vocabulary of `benchmark`."""
    published = json.loads(Path(reference_files, "checkpoints", "Qwen3.5-4B", "config.json").read_text())
    text, vision = published["text_config"], published["vision_config"] | {"depth": 4}
    text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4], "max_position_embeddings": 32768}
    text["vocab_size"] = BENCHMARK_ROWS
    del text["model_type"], text["eos_token_id"], vision["model_type"]
    tokenizer = benchmark_tokenizer(reference_files, vocabulary.ADDED_TOKENS + len(_ADDED_TOKENS))
    return _save_hybrid(folder, tokenizer, _TEMPLATE, text, vision, mtp=False, tied=True, dtype="bfloat16")


def mtp_oracle(folder, model):
    """transformers' head for `model`, which it loaded from `folder`."""
    from transformers.modeling_layers import MtpModel

    model.config.name_or_path = str(folder)
    model.config.text_config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    return MtpModel.from_pretrained(model).eval()


def rewritten(base, folder, change):
    """A copy of a checkpoint whose tensors are `change(its tensors)`, by name."""
    from safetensors.torch import load_file, save_file

    folder = Path(shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors")))
    tensors = change(load_file(base / "model.safetensors"))
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def _save_hybrid(folder, tokenizer, template, text, vision, mtp, *, weights=True, **options):
    """The processor's files are Qwen3-VL's, and so are the special tokens in the config."""
    import transformers

    shared = {"hidden_size": text["hidden_size"]}
    folder = _save(folder, tokenizer, template, shared, {}, weights=False, **options)
    base = json.loads((folder / "config.json").read_text())
    config = (transformers.Qwen3_5MoeConfig if "num_experts" in text else transformers.Qwen3_5Config)(
        text_config={"vocab_size": base["text_config"]["vocab_size"], "mtp_num_hidden_layers": 1} | text,
        vision_config=vision | {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []},
        **{key: value for key, value in base.items() if key.endswith(("_token_id", "dtype", "tie_word_embeddings"))},
    )
    config.architectures = [type(config).__name__.replace("Config", "ForConditionalGeneration")]
    config.save_pretrained(folder)
    if weights:
        _save_weights(folder, config, mtp)
    return folder


def _save_weights(folder, config, mtp):
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    shapes = {name: each.shape for name, each in model.named_parameters()}
    if mtp:
        width, full = config.text_config.hidden_size, config.text_config.layer_types.index("full_attention")
        layer = f"model.language_model.layers.{full}."
        shapes |= {name.replace(layer, "mtp.layers.0."): each for name, each in shapes.items() if layer in name}
        shapes |= {f"mtp.{name}.weight": (width,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        shapes["mtp.fc.weight"] = width, 2 * width
    generator = torch.Generator().manual_seed(0)
    tensors = {name: _random(name, shape, generator).to(config.dtype) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _random(name, shape, generator):
    import torch

    if name.endswith("A_log"):
        return torch.linspace(-5, 0, shape[0])[torch.randperm(shape[0], generator=generator)]
    if ".experts." in name:
        return torch.stack([random_tensor(name, shape[1:], generator) for _ in range(shape[0])])
    adds_one = len(shape) == 1 and name.endswith(".weight") and not re.search("visual|linear_attn", name)
    return random_tensor(name, shape, generator) - int(adds_one)
