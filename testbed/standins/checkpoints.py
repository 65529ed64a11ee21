"""The stand-in checkpoints. Each builder fills a folder and returns its path; overrides are fields of `Spec`."""

import hashlib
import json
import math
import os
import tempfile
from pathlib import Path

from testbed.standins import vocabulary
from testbed.standins.layout import Spec, tensor_shapes, write

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BENCHMARK_ROWS = 49152

# Characters of several bytes are here so that some tokens hold only a part of one.
_CORPUS = """system
user
assistant
You are a helpful assistant. Describe this picture. What is in the image, and which colour is it?
Hello, world! The capital of France is Paris. Tell me a story about the quick brown fox and the lazy dog.
{"name": "get_weather", "arguments": {"city": "Paris"}} [{"bbox_2d": [1, 2], "label": "red circle"}] true false null
café naïve 你好 世界 你们 🙂 🙃"""


def tiny(folder, family="qwen2_5_vl", *, seed=0, **overrides):
    """Seeded random weights, steep enough that a wrong position or picture changes the answer."""
    spec = Spec(family=family, **overrides)
    tokenizer = tiny_tokenizer()
    return write(folder, spec, tokenizer, random_tensors(spec, tokenizer, seed))


def tiny_tokenizer():
    return vocabulary.learn([_CORPUS], 440)


def smollm(folder):
    """SmolLM2's trained decoder behind a random ViT. Raises OSError if it is not cached and the hub is away."""
    import torch
    from safetensors.torch import load_file

    config = json.loads(_smollm_file("config.json").read_bytes())
    bpe = json.loads(_smollm_file("tokenizer.json").read_bytes())["model"]
    tokenizer = vocabulary.assemble(bpe["vocab"], bpe["merges"])
    spec = Spec(
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        mlp_width=config["intermediate_size"],
        max_positions=config["max_position_embeddings"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=config["rope_theta"],
        mrope_section=(8, 12, 12),
        tied=True,
        dtype="bfloat16",
    )
    rows = spec.embedding_rows(tokenizer)
    tensors = load_file(_smollm_file("model.safetensors"))
    trained = tensors["model.embed_tokens.weight"]
    # A new token with the mean embedding gets the mean logit, so the model does not choose it.
    tensors["model.embed_tokens.weight"] = torch.cat([trained, trained.mean(0).expand(rows - len(trained), -1)])
    generator = torch.Generator().manual_seed(0)
    for name, shape in tensor_shapes(spec, rows).items():
        if name not in tensors:  # Llama is Qwen2 with zero QKV biases
            tensors[name] = random_tensor(name, shape, generator) if name.startswith("visual.") else torch.zeros(shape)
    return write(folder, spec, tokenizer, tensors)


def benchmark(folder, reference_files):
    """The 3B's widths with 4 decoder layers and 4 ViT blocks, and random weights stored in bfloat16.

    The vocabulary is the first third of Qwen's, which makes the head a quarter of the weights that a decode step reads.
    """
    tokenizer = benchmark_tokenizer(reference_files, vocabulary.ADDED_TOKENS)
    spec = Spec(
        layers=4,
        width=2048,
        heads=16,
        kv_heads=2,
        mlp_width=11008,
        vocab_size=BENCHMARK_ROWS,
        max_positions=32768,
        rope_theta=1e6,
        mrope_section=(16, 24, 24),
        vision_depth=4,
        vision_width=1280,
        vision_heads=16,
        vision_mlp_width=3420,
        full_attention_blocks=(3,),
        dtype="bfloat16",
    )
    return write(folder, spec, tokenizer, random_tensors(spec, tokenizer, 0))


def benchmark_tokenizer(reference_files, added_tokens):
    published = Path(reference_files) / "checkpoints" / "tokenizer"
    vocab = json.loads((published / "vocab.json").read_bytes())
    vocab = {token: index for token, index in vocab.items() if index < BENCHMARK_ROWS - added_tokens}
    lines = (published / "merges.txt").read_text(encoding="utf-8").splitlines()
    pairs = (line.split(" ") for line in lines if not line.startswith("#version"))
    return vocabulary.assemble(vocab, [pair for pair in pairs if {*pair, "".join(pair)} <= vocab.keys()])


def cached(build, **options):
    """`build(folder, **options)`, cached until the source that builds it changes. The folder is shared: read only."""
    source = b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in _BUILDING_MODULES)
    key = hashlib.sha256(source + repr(sorted(options.items())).encode()).hexdigest()[:16]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vl-serve-standins"
    folder = root / f"{build.__name__}-{key}"
    if not folder.is_dir():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            built = build(Path(scratch) / "checkpoint", **options)
            try:
                built.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another process built it first
                    raise
    return folder


_BUILDING_MODULES = ("checkpoints", "idefics3", "layout", "qwen3", "vocabulary")


def random_tensors(spec, tokenizer, seed):
    import torch

    generator = torch.Generator().manual_seed(seed)
    shapes = tensor_shapes(spec, spec.embedding_rows(tokenizer))
    return {name: random_tensor(name, shape, generator) for name, shape in shapes.items()}


def random_tensor(name, shape, generator):
    import torch

    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return noise / math.sqrt(math.prod(shape[1:]))
    return 0.1 * noise + name.endswith(".weight")  # a norm's gain lies near 1, a bias near 0


def _smollm_file(name):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    return Path(try_to_load_from_cache(SMOLLM, name) or hf_hub_download(SMOLLM, name))
