"""Our side of the comparison. Answers come from a whole engine; the stages before them, from the code that it runs."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes, load_model
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.client.engine import EngineClient
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import RequestError, StartupError
from vl_engine.inputs.media.documents import DocumentPage
from vl_engine.inputs.prompts.builder import PromptBuilder
from vl_engine.inputs.prompts.messages import Conversation
from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.lora.snapshot import AdapterSnapshot
from vl_engine.lora.vision import VisionChanges
from vl_engine.models.interfaces import as_clip
from vl_engine.protocol.adapter import Adapter
from vl_engine.protocol.request import Media, Prompt, Request
from vl_engine.protocol.stats import EngineInfo
from vl_engine.sampling_params import SamplingParams
from vl_kernels import Kernels, self_test
from vl_serve.verify.cases import Case
from vl_serve.verify.stages import EngineAnswer, Inputs

_ALTERNATIVES = 5  # logprobs compared at each step, besides the chosen token's

ImageOptions = tuple[int, int, bool]  # min_pixels, max_pixels and do_image_splitting


@dataclass(frozen=True)
class Asked:
    conversation: Conversation
    image_options: ImageOptions | None  # None leaves transformers to read the checkpoint's
    request: Request
    pixels: list[Tensor]  # of each image or video: uint8 [frames, 3, height, width]


async def build(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    cases: Sequence[Case],
    max_tokens: int,
    adapter: Adapter | None = None,
) -> list[Asked]:
    """Needs no weights, so a conversation that cannot be compared is refused before any are loaded."""
    builder = PromptBuilder(settings, checkpoint, tokenizer, trusted=True)
    params = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=max_tokens, logprobs=_ALTERNATIVES)
    asked = []
    for case in cases:
        try:
            conversation = builder.read_chat(case.messages, mm_processor_kwargs=case.mm_processor_kwargs)
            prompt = await builder.build(conversation, adapter=adapter)
            asked.append(as_asked(conversation, builder.request(case.name, prompt, params), checkpoint))
        except RequestError as error:
            raise StartupError(f"In {case.name}: {error}") from None
    return asked


def as_asked(conversation: Conversation, request: Request, checkpoint: Checkpoint) -> Asked:
    pixels = [item.source.load() for item in request.prompt.media if item.source]
    conversation = _with_drawn_pages(conversation, request.prompt, pixels)
    return Asked(conversation, _image_options(conversation, checkpoint), request, pixels)


async def answer(
    settings: EngineSettings, tokenizer: Tokenizer, asked: Sequence[Asked]
) -> tuple[EngineInfo, list[EngineAnswer]]:
    """All at once, so that batching is part of what is verified."""

    async def one(request: Request) -> EngineAnswer:
        updates = [update async for updates in engine.generate(request) for update in updates]
        token_ids = [token for update in updates for token in update.token_ids]
        return EngineAnswer(token_ids, [entry for update in updates for entry in update.logprobs or ()])

    with EngineClient(settings, tokenizer) as engine:
        return engine.info, await asyncio.gather(*(one(each.request) for each in asked))


def inputs(checkpoint: Checkpoint, asked: Asked) -> Inputs:
    prompt = asked.request.prompt
    mean, std = (torch.tensor(values)[:, None, None] for values in (checkpoint.pixels.mean, checkpoint.pixels.std))
    positions, _ = checkpoint.family.positions(prompt)
    return Inputs(prompt.token_ids, [(pixels - mean) / std for pixels in asked.pixels], torch.from_numpy(positions).T)


@torch.inference_mode()
def embed(
    checkpoint: Checkpoint, asked: Sequence[Asked], dtype: torch.dtype, device: torch.device, attention_backend: str
) -> list[list[Tensor]]:
    """Loads the vision encoder alone, on the kernels that an engine would choose. Each item's outputs, side by side."""

    def kernels_for(dtype: torch.dtype) -> Kernels:
        shapes = kernel_shapes(VisionLanguageModel(checkpoint.config, TensorParallelRank()))
        return self_test(device, dtype, shapes, attention_backend=attention_backend)[0]

    model = load_model(checkpoint, HostDeviceCopier(device), dtype, kernels_for, vision_only=True)
    adapter = asked[0].request.prompt.adapter
    encoder = VisionChanges(AdapterSnapshot.load(adapter.file), model).encoder() if adapter else model.vision
    return [
        [torch.cat(encoder([as_clip(item)], checkpoint.pixels), dim=1).float().cpu() for item in each.pixels]
        for each in asked
    ]


def _with_drawn_pages(conversation: Conversation, prompt: Prompt, pixels: list[Tensor]) -> Conversation:
    """transformers reads no documents, so each page stands as the picture that we drew of it."""
    counts = Counter(item.source.param for item in prompt.media if isinstance(item.source, DocumentPage))
    conversation = conversation.with_pages([counts.get(ref.param, 1) for ref in conversation.media])
    media = [
        replace(ref, source=_whole_picture(item, frames)) if item.document_key else ref
        for ref, item, frames in zip(conversation.media, prompt.media, pixels, strict=True)
    ]
    return replace(conversation, media=media)


def _whole_picture(image: Media, frames: Tensor) -> Image.Image:
    """With its tiles, if it has any, joined again."""
    assert image.resize
    rows, columns = (max(count, 1) for count in image.resize.rows_and_columns)
    tiles = frames[: rows * columns].unflatten(0, (rows, columns))
    return Image.fromarray(tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).numpy())


def _image_options(conversation: Conversation, checkpoint: Checkpoint) -> ImageOptions | None:
    options = [ref.options for ref in conversation.media if ref.kind == "image"]
    if any(each.resized_width for each in options):
        raise RequestError("transformers' processor has no resized_width or resized_height. Use max_pixels.")
    limits = {
        (each.min_pixels, min(each.max_pixels or each.cap, each.cap), each.do_image_splitting) for each in options
    }
    if len(limits) > 1:
        raise RequestError("transformers' processor takes one min_pixels and one max_pixels for all of its images.")
    own = checkpoint.pixels
    return next(iter(limits - {(own.min_pixels, own.max_pixels, own.do_image_splitting)}), None)
