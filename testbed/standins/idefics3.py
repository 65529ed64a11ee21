"""An Idefics3 stand-in with seeded random weights. transformers builds and saves it, so its files are its own."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from testbed.standins.checkpoints import random_tensor, tiny_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE_DOCLING = "ibm-granite/granite-docling-258M"

_SPECIAL = [
    *("<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<end_of_utterance>"),
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),  # a fourth is plain text
    *("<doctag>", "</doctag>", "<text>", "</text>"),
]
_TEMPLATE = (
    "{% for turn in messages %}<|start_of_role|>{{ turn.role }}<|end_of_role|>"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end_of_text|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)


def downloaded(model):
    """The folder of a published checkpoint. Raises OSError if it is not cached and the hub is away."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if weights := try_to_load_from_cache(model, "model.safetensors"):
        return Path(weights).parent
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "merges.txt", "model.safetensors"]))


def tiny_idefics3(folder, *, tied=False, tile=64):
    """A tile is 8x8 patches and 2x2 tokens, and a picture's long side is four tiles."""
    import torch
    import transformers
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    learnt = json.loads(tiny_tokenizer().to_str())["model"]
    bpe = Tokenizer(models.BPE(learnt["vocab"], list(map(tuple, learnt["merges"]))))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bpe.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in _SPECIAL])
    end = bpe.token_to_id(_SPECIAL[0])
    ends = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    text = {
        "model_type": "llama",
        "num_hidden_layers": 3,
        "hidden_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 256,
        "vocab_size": bpe.get_vocab_size(),
        "rope_theta": 1e3,
    }
    vision = {"num_hidden_layers": 3, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 104}
    config = transformers.Idefics3Config(
        text_config=text | ends | {"tie_word_embeddings": tied},
        vision_config=vision | {"patch_size": 8, "image_size": tile},
        scale_factor=4,
        image_token_id=bpe.token_to_id("<image>"),
        pad_token_id=end,
        tie_word_embeddings=tied,
    )
    model, generator = transformers.Idefics3ForConditionalGeneration(config), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(random_tensor(name, parameter.shape, generator))
    model.save_pretrained(folder)
    images = Idefics3ImageProcessorPil(size={"longest_edge": 4 * tile}, max_image_size={"longest_edge": tile})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=_SPECIAL[0])
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_TEMPLATE)
    processor.save_pretrained(folder)
    return Path(folder)
