"""What transformers answers, in float32 on the CPU."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Reference:
    prompt_ids: list[int]
    token_ids: list[int]  # greedy; ends with the EOS id if one ended it
    logprobs: Any  # tensor [len(token_ids), vocabulary]
    text: str  # without special tokens


def frame_metadata(frames, fps):
    """Of a video that is given whole."""
    return {"fps": fps, "total_num_frames": frames, "frames_indices": list(range(frames))}


class Oracle:
    """Messages are Qwen's: `{"type": "image", "image": PIL}` and `{"type": "video", "video": [PIL, ...], "fps": 2}`.

    Further keywords go to the processor, such as `size={"shortest_edge": min_pixels, "longest_edge": max_pixels}`.
    """

    def __init__(self, folder, **processor_options):
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self.processor = AutoProcessor.from_pretrained(folder, **processor_options)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, messages, **processor_kwargs):
        """The processor's whole output, for messages or for a prompt's text."""
        import numpy as np

        if isinstance(messages, str):
            return self.processor(text=[messages], return_tensors="pt")
        parts = [part for turn in messages if not isinstance(turn["content"], str) for part in turn["content"]]
        if images := [part["image"] for part in parts if part["type"] == "image"]:
            processor_kwargs["images"] = images
        if videos := [part for part in parts if part["type"] == "video"]:
            processor_kwargs["videos"] = [np.stack([np.asarray(frame) for frame in part["video"]]) for part in videos]
            processor_kwargs["video_metadata"] = [frame_metadata(len(p["video"]), p.get("fps", 2)) for p in videos]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.processor(text=[text], return_tensors="pt", **processor_kwargs)

    def prompt_logprobs(self, messages):
        """[prompt tokens - 1, vocabulary]: the distribution of each token but the first."""
        return self.model(**self.inputs(messages)).logits[0, :-1].detach().log_softmax(-1)

    def answer(self, messages, max_tokens=8, *, ignore_eos=False, **processor_kwargs):
        """Greedy decoding with no penalty, whatever the checkpoint's defaults."""
        import torch

        inputs = self.inputs(messages, **processor_kwargs)
        prompt_ids = inputs["input_ids"][0].tolist()
        output = self.model.generate(
            **inputs,
            **({"eos_token_id": None} if ignore_eos else {}),
            max_new_tokens=max_tokens,
            do_sample=False,
            use_cache=True,
            repetition_penalty=1.0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        token_ids = output.sequences[0, len(prompt_ids) :].tolist()
        text = self.processor.tokenizer.decode(token_ids, skip_special_tokens=True)
        return Reference(prompt_ids, token_ids, torch.cat(output.logits).log_softmax(-1), text)
