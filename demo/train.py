"""Trains the demo checkpoint from a fixed seed, on one CPU core: `python -m demo.train`.

The ViT learns a code for each token by itself. The decoder then learns to answer from the ViT's codes, helped by
side losses that ask it for the facts behind each answer. Both are folded into one ordinary Qwen2.5-VL checkpoint.
"""

import argparse
import math
import random
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import trange

from demo import conversations, sight
from demo.conversations import COORDINATES, OUTCOMES, ROW_LENGTH, TOKENIZER
from demo.network import SPEC, Tensors, decode, encode, linear, norm
from testbed.standins.layout import tensor_shapes, write
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER

BATCH = 16
ROWS = SPEC.embedding_rows(TOKENIZER)
SHAPES = tensor_shapes(SPEC, ROWS)
SHARED_ROWS = torch.tensor(conversations.shared_rows(ROWS))
COORDINATE_IDS = torch.tensor([conversations.whole_token(str(value)) for value in COORDINATES])
FACT_SIZES = [6, 3, 5, 2]  # colours, forms, places, pictures

Report = dict[str, float]


def train_sight(steps: int) -> tuple[Tensors, list[sight.Seen]]:
    """Also returns the later drawings with the codes that the ViT gave before it had learnt from them."""
    rng, pool = random.Random(0), []
    shapes = {
        name: shape for name, shape in SHAPES.items() if name.startswith(("visual.blocks", "visual.merger.mlp.0"))
    }
    shapes |= {"still_patch": (SPEC.vision_width, 3 * 14 * 14)}
    tensors = _initial(
        shapes | {"code.weight": (sight.CODE_SIZE, 4 * SPEC.vision_width), "code.bias": (sight.CODE_SIZE,)}
    )
    weights = torch.ones(sight.CODE_SIZE)
    weights[sight.FORM], weights[sight.COUNT] = 2, 0.25

    def step(index: int) -> tuple[torch.Tensor, Report]:
        drawings, resized, pixels = sight.batch(rng, BATCH)
        truth = torch.from_numpy(np.stack([sight.true_codes(drawing, resized) for drawing in drawings]))
        codes = linear(tensors, "code", encode(tensors, pixels))
        if index >= 0.6 * steps:
            pool.extend(sight.Seen(*seen) for seen in zip(drawings, [resized] * BATCH, codes.detach(), strict=True))
        covered = truth[..., sight.COLOUR].sum(-1) > 0
        parts = {"colour": sight.COLOUR, "form": sight.FORM, "count": sight.COUNT}
        report = {
            name: (codes[covered][:, part].argmax(-1) == truth[covered][:, part].argmax(-1)).float().mean().item()
            for name, part in parts.items()
        }
        report["box error"] = 28 * (codes - truth)[covered][:, sight.BOX].abs().mean().item()
        return (_errors(codes, truth) * weights).sum(-1).mean(), report

    _optimise(tensors, steps, step)
    return tensors, pool


def train_speech(steps: int, pool: list[sight.Seen]) -> Tensors:
    rng = random.Random(1)
    shapes = {name: shape for name, shape in SHAPES.items() if not name.startswith("visual.")}
    heads = {"cell": 3, "facts": sum(FACT_SIZES), "box": 4}
    shapes |= {f"{name}.weight": (size, SPEC.width) for name, size in heads.items()}
    tensors = _initial(shapes | {"picture.weight": (SPEC.width, sight.CODE_SIZE), "picture.bias": (SPEC.width,)})
    with torch.no_grad():
        tensors["model.embed_tokens.weight"].normal_(std=0.5)
        tensors["picture.bias"].normal_(std=0.3)
        # Near numbers start with near rows, so that a coordinate is learnt as a quantity.
        waves = torch.tensor(COORDINATES)[:, None] * torch.linspace(0.01, 0.12, 8)
        waves = torch.cat([waves.sin(), waves.cos()], -1) @ torch.randn(16, SPEC.width) / 8**0.5
        tensors["model.embed_tokens.weight"][COORDINATE_IDS] = 0.5 * waves
        tensors["lm_head.weight"][COORDINATE_IDS] = 0.1 * waves

    def step(_: int) -> tuple[torch.Tensor, Report]:
        rows = [conversations.conversation(rng, pool) for _ in range(BATCH)]

        def column(name: str) -> torch.Tensor:
            return torch.from_numpy(np.stack([getattr(row, name)[:ROW_LENGTH] for row in rows]))

        cells, branches, answering = column("cells"), column("branches"), column("targets") >= 0
        pictured = ~cells[..., 0].isnan()
        words = F.embedding(SHARED_ROWS[column("ids")], tensors["model.embed_tokens.weight"])
        x = torch.where(pictured[..., None], linear(tensors, "picture", column("codes")), words)
        visible = ((branches[:, None] == 0) | (branches[:, None] == branches[..., None])).tril()
        layers = decode(tensors, x, column("positions"), visible)

        hidden = norm(layers[-1][answering])
        logprobs = linear(tensors, "lm_head", hidden).log_softmax(-1)
        targets, coordinates = column("targets")[answering], column("coordinates")[answering]
        numeric = ~coordinates.isnan()
        near = (-((torch.tensor(COORDINATES) - coordinates[numeric, None]) ** 2) / (2 * 3.0**2)).softmax(-1)
        loss = F.nll_loss(logprobs, targets.masked_fill(numeric, -100), reduction="sum")
        loss = 4 * (loss - (logprobs[numeric][:, COORDINATE_IDS] * near).sum()) / len(targets)
        facts = linear(tensors, "facts", hidden).split(FACT_SIZES, -1)
        for logits, truth in zip(facts, column("facts")[answering].T, strict=True):
            loss = loss + 0.5 * F.cross_entropy(logits, truth, ignore_index=-1, reduction="sum") / len(targets)
        loss = loss + _errors(linear(tensors, "box", hidden), column("boxes")[answering] - 2.5).sum(-1).mean()
        found = linear(tensors, "cell", norm(layers[0][pictured]))
        loss = loss + 0.5 * _errors(found, (cells[pictured] - torch.tensor([2, 2, 0.5]))).sum(-1).mean()

        wrong = ((logprobs.argmax(-1) != targets) & ~numeric).float()
        outcomes, last = column("outcomes")[answering], targets == conversations.ids("<|im_end|>")[0]
        report = {
            f"{name} slips": (wrong[outcomes == index].sum() / answers).item()
            for index, name in enumerate(OUTCOMES)
            if (answers := (last & (outcomes == index)).sum())
        }
        if numeric.any():
            said = COORDINATES.step * logprobs[numeric][:, COORDINATE_IDS].argmax(-1)
            report["box error"] = (said - coordinates[numeric]).abs().mean().item()
        return loss, report

    _optimise(tensors, steps, step)
    return tensors


@torch.no_grad()
def export(folder: Path, tensors: Tensors) -> None:
    """Drops the side losses' heads, and folds the code and its projection into the merger's last layer."""
    still = tensors["still_patch"].view(-1, 3, 1, 14, 14)
    folded = {
        "visual.patch_embed.proj.weight": still.repeat(1, 1, 2, 1, 1) / 2,
        "visual.merger.mlp.2.weight": tensors["picture.weight"] @ tensors["code.weight"],
        "visual.merger.mlp.2.bias": linear(tensors, "picture", tensors["code.bias"]),
        "model.embed_tokens.weight": tensors["model.embed_tokens.weight"][SHARED_ROWS],
    }
    gains = {name: torch.ones(shape) for name, shape in SHAPES.items() if _is_gain(name, shape)}
    merged = tensors | folded | gains
    write(folder, SPEC, TOKENIZER, {name: merged[name].detach() for name in SHAPES})


def _is_gain(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 and name.endswith(".weight")


def _initial(shapes: dict[str, tuple[int, ...]]) -> Tensors:
    torch.manual_seed(0)
    tensors = {}
    for name, shape in shapes.items():
        if not _is_gain(name, shape):
            scale = (
                0.3 if name.endswith(("o_proj.weight", "attn.proj.weight", "down_proj.weight", "code.weight")) else 1
            )
            tensors[name] = scale * torch.randn(shape) / math.sqrt(shape[1]) if len(shape) == 2 else torch.zeros(shape)
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}


def _errors(found: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Smooth L1, and zero where the truth is NaN."""
    return F.smooth_l1_loss(found, truth.nan_to_num(), reduction="none", beta=0.5) * ~truth.isnan()


def _optimise(tensors: Tensors, steps: int, step: Callable[[int], tuple[torch.Tensor, Report]]) -> None:
    """Muon for the inner matrices, which needs far fewer samples than Adam does."""
    blocks = ("still_patch", "visual.", "model.layers.")
    inner = {name for name, tensor in tensors.items() if tensor.ndim == 2 and name.startswith(blocks)}
    optimisers = [
        torch.optim.Muon(
            [tensors[name] for name in sorted(inner)],
            4e-3,
            weight_decay=0.03,
            momentum=0.9,
            adjust_lr_fn="match_rms_adamw",
        ),
        torch.optim.AdamW(
            [tensors[name] for name in sorted(tensors.keys() - inner)], 4e-3, (0.9, 0.98), weight_decay=0, fused=True
        ),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimiser, lambda index: min((index + 1) / 50, 1, 1.4 * (1 - index / steps)))
        for optimiser in optimisers
    ]
    reports = defaultdict(list)
    for index in (progress := trange(steps, disable=None)):
        loss, report = step(index)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(tensors.values(), 1.0)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        for name, value in (report | {"loss": loss.item()}).items():
            reports[name].append(value)
        if (index + 1) % 200 == 0:
            means = ", ".join(f"{name} {np.mean(values):.3f}" for name, values in sorted(reports.items()))
            progress.write(f"step {index + 1}: {means}")
            reports.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DEMO_FOLDER)
    parser.add_argument("--sight-steps", type=int, default=4000)
    parser.add_argument("--speech-steps", type=int, default=4400)
    parser.add_argument(
        "--sight-file", type=Path, help="keeps the trained ViT, so that a later run trains the decoder only"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    if args.sight_file and args.sight_file.exists():
        vision, pool = torch.load(args.sight_file, weights_only=False)
    else:
        vision, pool = train_sight(args.sight_steps)
        if args.sight_file:
            torch.save((vision, pool), args.sight_file)
    export(args.output, vision | train_speech(args.speech_steps, pool))


if __name__ == "__main__":
    main()
