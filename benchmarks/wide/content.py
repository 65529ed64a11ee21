"""A round's requests. Every system gets the same ones, and no cache or earlier answer can help with them."""

import base64
import functools
import io
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import pypdfium2
from matplotlib.cbook import get_sample_data
from PIL import Image

from benchmarks.wide.checkpoints import adapter_name
from benchmarks.wide.workloads import Media, Workload
from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.inputs.media.documents import open_document, render_page
from vl_engine.inputs.media.loader import MediaLoader
from vl_engine.models.pooling import EMBED_INSTRUCTION
from vl_serve.bench.workloads import WORDS, Body, random_jpeg

SERVED_NAME = "model"
_VIDEO_FPS = 12


def requests(workload: Workload, round_name: str, pages: Sequence[Path], png_model: str | None) -> list[Body]:
    """Pages are PDFs, or PNGs that are drawn for `png_model`.

    A request's `cache_salt` keeps it from the prefix cache, and in vl-serve from earlier images and answers too.
    """
    bodies = []
    for index in range(len(pages) if workload.reads_pages else workload.requests):
        seed = f"{workload.name} {round_name} {index}"
        shared_seed = workload.name if workload.cached else seed
        rng, shared = random.Random(seed), random.Random(f"shared {shared_seed}")
        salt, media = shared.randbytes(16).hex(), workload.media
        question = workload.prompt if isinstance(workload.prompt, str) else _words(rng, workload.prompt)
        content = [{"type": "text", "text": f"{_words(shared, workload.cached_words)} {question}".lstrip()}]
        if media and workload.reads_pages:
            content.insert(0, _png_part(pages[index], png_model, salt) if png_model else _pdf_part(pages[index]))
        elif media:
            content.insert(0, _GENERATED[media.kind](shared, media))
        if workload.pools:
            bodies.append({"model": SERVED_NAME, "cache_salt": salt} | _pooling_fields(workload, content[0], rng))
            continue
        body = {
            "model": adapter_name(index % workload.setup.adapters) if workload.setup.adapters else SERVED_NAME,
            "messages": [{"role": "user", "content": content}],
            "max_completion_tokens": workload.output_tokens,
            "temperature": 0,
            "cache_salt": salt,
        }
        if workload.ignore_eos:
            body["ignore_eos"] = True
        if workload.reads_pages:
            body["skip_special_tokens"] = False  # vLLM would drop the DocTags
        if media and media.longest_edge:
            body["mm_processor_kwargs"] = {"size": {"longest_edge": media.longest_edge}}
        if workload.schema == "same":
            body["cache_salt"] = workload.name  # vl-serve keeps a compiled grammar for one salt
        if workload.schema:
            schema = _schema(rng if workload.schema == "new" else random.Random(0))
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "rows", "schema": schema}}
        bodies.append(body | dict(workload.fields))
    return bodies


@functools.cache
def has_text_layer(page: Path) -> bool:
    with pypdfium2.PdfDocument(page) as pdf:
        return bool(pdf[0].get_textpage().get_text_bounded().strip())


def _pooling_fields(workload: Workload, image: Body, rng: random.Random) -> Body:
    """In vLLM's forms, with what makes it write Qwen's prompts."""
    if workload.documents:
        documents = [_words(rng, int(workload.prompt)) for _ in range(workload.documents)]
        return {"query": {"content": [image]}, "documents": documents}
    messages = [{"role": "system", "content": EMBED_INSTRUCTION}, {"role": "user", "content": [image]}]
    return {"messages": messages, "add_generation_prompt": True, "add_special_tokens": True}


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def _schema(rng: random.Random) -> dict[str, Any]:
    """It asks for more than fits in an answer, so every answer has the same length."""
    types = [{"type": "integer"}, {"type": "string"}, {"enum": rng.sample(WORDS, 4)}, {"type": "boolean"}]
    properties = {name: types[index % len(types)] for index, name in enumerate(rng.sample(WORDS, 12))}
    row = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "array", "items": row, "minItems": 4}


def _data_url(mime_type: str, content: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"


def _image_url(image: Image.Image, format: str) -> str:
    file = io.BytesIO()
    image.save(file, format)
    return _data_url(f"image/{format}", file.getvalue())


def _image_part(rng: random.Random, media: Media) -> Body:
    return {"type": "image_url", "image_url": {"url": random_jpeg(rng, media.size)}}


def _photo_part(rng: random.Random, media: Media) -> Body:
    """A random crop of the U.S. Navy's public-domain portrait of Grace Hopper, which comes with matplotlib."""
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as photo:
        left, top = (rng.uniform(0, side / 8) for side in photo.size)
        crop = photo.resize(media.size, box=(left, top, left + photo.width * 7 / 8, top + photo.height * 7 / 8))
    return {"type": "image_url", "image_url": {"url": _image_url(crop, "jpeg")}}


def _video_part(rng: random.Random, media: Media) -> Body:
    """H.264 of a picture that pans."""
    picture = np.asarray(Image.frombytes("RGB", (16, 9), rng.randbytes(16 * 9 * 3)).resize(media.size))
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=_VIDEO_FPS, options={"preset": "ultrafast", "g": "48"})
        stream.width, stream.height = media.size
        for index in range(media.seconds * _VIDEO_FPS):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, index, axis=1))))
        container.mux(stream.encode())
    return {"type": "video_url", "video_url": {"url": _data_url("video/mp4", file.getvalue())}}


_GENERATED = {"image": _image_part, "photo": _photo_part, "video": _video_part}


def _pdf_part(page: Path) -> Body:
    return {"type": "file", "file": {"file_data": _data_url("application/pdf", page.read_bytes()), "pages": 1}}


def _png_part(page: Path, model: str, salt: str) -> Body:
    """vLLM's image caches ignore `cache_salt`, but know an image by its `uuid` if it has one."""
    return {"type": "image_url", "image_url": {"url": _drawn_page(page, model)}, "uuid": salt}


@functools.cache
def _drawn_page(page: Path, model: str) -> str:
    """The pixels that vl-serve draws for this model. They have the model's size, so no server resizes them."""
    settings = EngineSettings(model=model)
    options = MediaLoader(settings, Checkpoint(model), trusted=True).defaults.image
    drawn = render_page(open_document(page, settings, page.name), 1, options, page.name)
    return _image_url(Image.fromarray(drawn.pixels), "png")
