"""transformers' side of the comparison, used as its model card says."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os.path import expanduser
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.image_utils import load_image

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import vision_dtype
from vl_engine.errors import StartupError
from vl_engine.protocol.request import Media
from vl_serve.verify.families import reference_family
from vl_serve.verify.ours import Asked
from vl_serve.verify.quantized import rounding_like_the_engine, unquantized_model
from vl_serve.verify.stages import Inputs, Outputs


class TransformersModel:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: str, adapter: Path | None = None) -> None:
        self._dtype, self._device, self._config = dtype, device, checkpoint.config
        family = reference_family(checkpoint.config)
        # transformers would run a GPU's recurrent layers in this library, which rounds float32 to 10 bits.
        sys.modules["fla"] = None  # type: ignore[assignment]
        try:
            self._processor = _load_processor(checkpoint, family.processor_options)
            dtypes = {"": dtype, "text_config": dtype, "vision_config": vision_dtype(dtype)}  # as the engine has them
            config = AutoConfig.from_pretrained(checkpoint.folder)
            if checkpoint.overrides:
                config = type(config).from_dict(copy.deepcopy(checkpoint.raw_config))
            if checkpoint.config.quantization:
                model = unquantized_model(checkpoint, config, dtypes)
            else:
                model = AutoModelForImageTextToText.from_pretrained(checkpoint.folder, config=config, dtype=dtypes)
            self._model = model.to(device)
            self._family = family(self._model, checkpoint.config)
            if adapter:
                from vl_serve.verify.adapter import apply_with_peft

                apply_with_peft(self._model, adapter, checkpoint.family)
        except (OSError, ValueError, RuntimeError) as error:
            raise StartupError(f"transformers cannot load the model on {device}: {error}") from None

    def process(self, asked: Asked) -> Any:
        """transformers reads the images itself. It has no video reader, so it is given the frames that we sampled."""
        arguments: dict[str, Any] = {}
        if images := [ref.source for ref in asked.conversation.media if ref.kind == "image"]:
            arguments["images"] = list(map(_read, images))
        if asked.image_options:
            arguments["images_kwargs"] = self._family.image_options(*asked.image_options)
        media = zip(asked.request.prompt.media, asked.pixels, strict=True)
        if videos := [(item, frames) for item, frames in media if item.kind == "video"]:
            timing = [_timing(video) for video, _ in videos]
            options = {"do_resize": False, "do_sample_frames": False, "video_metadata": timing}
            arguments |= {"videos": [frames for _, frames in videos], "videos_kwargs": options}
        messages = asked.conversation.messages
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self._processor(text=[text], return_tensors="pt", **arguments)

    def inputs(self, asked: Asked, batch: Any) -> Inputs:
        pixels = in_order(asked, self._family.pixels(batch, asked.request.prompt.media))
        return Inputs(batch["input_ids"][0].tolist(), pixels, self._family.positions(batch))

    def outputs(self, asked: Asked, batch: Any, answer: list[int]) -> tuple[Outputs, Outputs]:
        """In the engine's type and with its 8-bit roundings, and in float32."""
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # the patch embedding is a convolution
            with rounding_like_the_engine(self._model.get_decoder(), self._config, self._dtype):
                plain = self._follow(asked, batch, answer)
            if self._dtype == torch.float32 and not self._config.int8_kv_cache:
                return plain, plain
            with self._in_float32():
                return plain, self._follow(asked, batch, answer)

    @torch.no_grad()
    def _follow(self, asked: Asked, batch: Any, answer: list[int]) -> Outputs:
        """`generate` is held to our answer, so that every step can be compared even after a near-tie."""
        inputs = {name: value.to(self._device) for name, value in batch.items()}
        embeddings = in_order(asked, self._family.embeddings(inputs, asked.request.prompt.media))
        start = inputs["input_ids"].shape[1]
        generated = self._model.generate(
            **inputs,
            prefix_allowed_tokens_fn=lambda _, tokens: [answer[len(tokens) - start]],
            max_new_tokens=len(answer),
            eos_token_id=None,
            do_sample=False,
            use_cache=True,  # Granite-Docling's config turns it off
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs = torch.cat(generated.logits).float().log_softmax(-1).cpu()
        return Outputs([each.float().cpu() for each in embeddings], logprobs)

    @contextmanager
    def _in_float32(self) -> Iterator[None]:
        """Each layer's weights are widened only while it runs, so this needs little more memory than the model."""

        visual = set(self._family.vision_model().modules())

        def widen(module: nn.Module, *_: Any) -> None:
            module.float()

        def narrow(module: nn.Module, *_: Any) -> None:
            module.to(vision_dtype(self._dtype) if module in visual else self._dtype)

        # Qwen casts the pixels to this layer's type before it runs, so it stays wide throughout.
        first = self._family.patch_convolution()
        with ExitStack() as undo:
            widen(first)
            undo.callback(narrow, first)
            undo.enter_context(first.register_forward_pre_hook(lambda _, inputs: inputs[0].float()))
            for module in self._model.modules():
                if module not in first.modules() and list(module.parameters(recurse=False)):
                    undo.enter_context(module.register_forward_pre_hook(widen))
                    undo.enter_context(module.register_forward_hook(narrow))
            yield


def _load_processor(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    """An adapter's folder may hold any of a processor's parts, and its base has the rest."""
    if checkpoint.tokenizer_folder == checkpoint.image_processor_folder:
        processor = AutoProcessor.from_pretrained(checkpoint.tokenizer_folder, **options)
    else:
        processor = AutoProcessor.from_pretrained(checkpoint.folder, **options)
        processor.tokenizer = AutoTokenizer.from_pretrained(checkpoint.tokenizer_folder)
        processor.image_processor = AutoImageProcessor.from_pretrained(checkpoint.image_processor_folder, **options)
    if checkpoint.adapter:
        processor.chat_template = checkpoint.chat_template
    return processor


def _timing(video: Media) -> dict[str, Any]:
    """At one frame a second, a frame's index is its time and the count of frames is the duration."""
    seconds = video.seconds_per_grid * video.grid.t
    return {"fps": 1, "total_num_frames": seconds, "frames_indices": list(video.frame_times)}


def _read(source: str | Image.Image) -> Any:
    if not isinstance(source, str):
        return source
    try:
        return load_image(url2pathname(urlsplit(source).path) if source.startswith("file:") else expanduser(source), 60)
    except Exception as error:  # its HTTP client, Pillow and base64 each raise their own
        raise StartupError(f"transformers cannot read {source[:80]}: {str(error)[:200]}") from None


def in_order(asked: Asked, by_kind: dict[str, list[Tensor]]) -> list[Tensor]:
    """transformers keeps images and videos apart."""
    return [by_kind[ref.kind].pop(0) for ref in asked.conversation.media]
