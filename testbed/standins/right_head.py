"""A tiny Qwen3.5 whose MTP head is made to be right."""

from pathlib import Path

from testbed.standins.checkpoints import cached
from testbed.standins.qwen3_5 import cached_hybrid, rewritten


def cached_right_head(**options):
    base = cached_hybrid(mtp=True, experts=False, **options)
    return cached(right_head, base=str(base), source=Path(__file__).read_text())


def right_head(folder, base, source=None):
    """The likeliest token after t is t + 1, for the model and for its head. The context still moves every logit.

    Greedy answers thus follow the head, and sampled ones leave it at about every third token.
    """
    import torch

    def change(tensors):
        name = "model.language_model.embed_tokens.weight"
        rows = torch.nn.functional.rms_norm(tensors[name], tensors[name].shape[1:])
        fc = torch.eye(*tensors["mtp.fc.weight"].shape) * 8
        return tensors | {name: rows * 8, "lm_head.weight": rows.roll(1, 0) * 0.085, "mtp.fc.weight": fc}

    return rewritten(Path(base), folder, change)
