"""Trains demo/spanish with peft, on one CPU core: `python -m demo.train_adapter`.

It is a LoRA adapter that makes the demo model name colours in Spanish.
"""

import argparse
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from tqdm import trange
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin

from demo.spanish_answers import FOLDER, answer
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER
from vl_engine.demo.drawings import SIZES, example

BATCH = 16
FIRST_SEED = 10**6  # the drawings below it stay unseen
# The other questions are there so that the adapter keeps their answers.
KINDS = {"colour": 6, "shape": 1, "place": 1, "count": 1, "describe": 1}
# The head is adapted too: Spanish words fall apart into letters, which the base model has never had to write.
TARGETS = r".*language_model.*_proj|lm_head"


def batch(model: PreTrainedModel, processor: ProcessorMixin, rng: random.Random) -> dict[str, torch.Tensor]:
    """The decoder's inputs for some questions and their answers, of which only the answers are labelled."""
    kinds, size = rng.choices(list(KINDS), list(KINDS.values()), k=BATCH), rng.choice(SIZES)
    examples = [example(FIRST_SEED + rng.randrange(10**9), kind, size) for kind in kinds]
    turns = [[{"type": "image"}, {"type": "text", "text": found.question}] for found in examples]
    chats = [[{"role": "user", "content": parts if rng.random() < 0.7 else parts[::-1]}] for parts in turns]
    questions = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    answers = [f"{answer(found)}<|im_end|>" for found in examples]
    inputs = processor(
        text=[question + said for question, said in zip(questions, answers, strict=True)],
        images=[found.drawings[0].image() for found in examples],
        padding=True,
        padding_side="left",
        return_tensors="pt",
    )
    ids = inputs["input_ids"]
    labels = torch.full_like(ids, -100)
    for row, said in zip(labels, processor.tokenizer(answers)["input_ids"], strict=True):
        row[-len(said) :] = torch.tensor(said)
    with torch.no_grad():  # the vision tower is not trained, so each picture is encoded once
        embeddings = model.get_input_embeddings()(ids)
        pictures = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
        embeddings[ids == model.config.image_token_id] = torch.cat(pictures)
    positions, _ = model.model.get_rope_index(**inputs)
    mask = inputs["attention_mask"]
    return {"inputs_embeds": embeddings, "position_ids": positions, "attention_mask": mask, "labels": labels}


def train(folder: Path, batches: int, steps: int) -> None:
    torch.manual_seed(0)
    rng, processor = random.Random(0), AutoProcessor.from_pretrained(DEMO_FOLDER)
    base = AutoModelForImageTextToText.from_pretrained(DEMO_FOLDER, dtype=torch.float32)
    pool = [batch(base, processor, rng) for _ in trange(batches, disable=None)]
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules=TARGETS))
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimiser = torch.optim.AdamW(trained, 4e-3, (0.9, 0.98), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda index: min((index + 1) / 10, 1 - index / steps))
    for index in (progress := trange(steps, disable=None)):
        loss = model(**pool[index % batches], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if (index + 1) % 25 == 0:
            progress.write(f"step {index + 1}: loss {loss.item():.4f}")

    config = model.peft_config["default"]
    config.base_model_name_or_path, config.inference_mode = "demo", True
    config.save_pretrained(folder)
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=FOLDER)
    parser.add_argument("--batches", type=int, default=75)
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    train(args.output, args.batches, args.steps)


if __name__ == "__main__":
    main()
