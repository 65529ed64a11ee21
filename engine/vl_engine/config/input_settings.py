"""The settings that govern prompts and media."""

from dataclasses import dataclass
from typing import Any

from vl_engine.config.declaration import (
    Declared,
    integer,
    json_object,
    number,
    one_of,
    setting,
    switch,
    table,
    text,
    words,
)
from vl_engine.config.media_kwargs import io_kwargs, processor_kwargs
from vl_engine.sampling_params import LOGPROBS_MODES

MEDIA_PER_PROMPT = {"image": 100, "video": 4}  # for a kind that limit_mm_per_prompt does not name


@dataclass(frozen=True, kw_only=True)
class InputSettings(Declared):
    limit_mm_per_prompt: dict[str, int] = setting(
        MEDIA_PER_PROMPT,
        table(image=integer(0), video=integer(0)),
        "The most images and videos in one prompt, across all turns. Each page of a document is an image.",
    )
    mm_processor_kwargs: dict[str, Any] = setting(
        {},
        processor_kwargs,
        "How media are resized and sampled. `max_pixels` also caps what a request may ask for.",
    )
    media_io_kwargs: dict[str, Any] = setting(
        {}, io_kwargs, 'How files are read, as in vLLM: `{"video": {"num_frames": 16}}`. See [inputs](inputs.md).'
    )
    structured_outputs_config: dict[str, Any] = setting(
        {},
        table(disable_any_whitespace=switch, disable_additional_properties=switch, backend=text),
        "Turns `disable_any_whitespace` or `disable_additional_properties` on for every request. `backend` is unused.",
    )
    chat_template: str | None = setting(None, text, "A Jinja file, or its text, to use in place of the checkpoint's.")
    default_chat_template_kwargs: dict[str, Any] = setting(
        {}, json_object, 'The `chat_template_kwargs` that a request does not give: `{"enable_thinking": false}`.'
    )
    logprobs_mode: str = setting(
        "raw_logprobs",
        one_of(*LOGPROBS_MODES),
        "What an answer's logprobs hold: `raw_logprobs`, the model's own; `processed_logprobs`, those that the token "
        "was drawn from; `raw_logits` or `processed_logits`.",
    )

    allow_private_media_urls: bool = setting(
        False, switch, "Fetches media from addresses that are not public, such as loopback and the local network."
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (), words, "If given, media are fetched only from these hosts and their subdomains."
    )
    allowed_local_media_path: str | None = setting(
        None, text, "A folder whose files requests may name, by path or by `file://` URL."
    )
    media_fetch_timeout_s: float = setting(20.0, number(), "The time for fetching all the URLs of one prompt.")

    max_media_bytes: int = setting(128 * 2**20, integer(), "The size of all the media files of one prompt together.")
    max_image_pixels: int = setting(120_000_000, integer(), "The pixels of an image or a frame, before resizing.")
    max_aspect_ratio: float = setting(200.0, number(above=1), "An image's long side over its short side.")
    max_document_pages: int = setting(50_000, integer(), "The pages in a PDF or a TIFF, whether asked for or not.")
    page_timeout_s: float = setting(20.0, number(), "The CPU time for opening a PDF, and for drawing one of its pages.")
    max_page_memory_bytes: int = setting(2 * 2**30, integer(), "The memory for the same.")
    max_video_frames: int = setting(768, integer(2), "The most frames sampled from a video, or given in a list.")
    max_video_seconds: float = setting(3600.0, number(), "The length of a video file.")
    max_video_pixels: int = setting(
        250 * 10**9, integer(), "The pixels in all the frames of a video file, which bound the work of decoding it."
    )
    video_index_timeout_s: float = setting(30.0, number(), "The CPU time for finding the frames of a video file.")
    max_messages: int = setting(
        2048, integer(), "The most messages, and the most tools, in a prompt. It may have 8 times as many parts."
    )
    max_n: int = setting(128, integer(), "The most answers that one request may ask for.")
    max_request_tokens: int = setting(
        2**22,
        integer(),
        "The tokens in all the prompts and answers of a request for several answers. One with logprobs counts as 4.",
    )
    max_sampling_entries: int = setting(
        2**20,
        integer(),
        "The entries of a request's `logit_bias`, `bad_words` and other lists, counted once for each copy of them.",
    )
    max_stop_strings: int = setting(64, integer(), "The most stop strings in a request.")
    max_stop_length: int = setting(1024, integer(), "The characters in a stop string.")
    max_schema_bytes: int = setting(
        256 * 2**10,
        integer(),
        "The size of a schema, regex, choice list or grammar, and of all enforced tools together.",
    )
    grammar_timeout_s: float = setting(
        5.0, number(), "The CPU time for compiling a schema, regex or grammar, and for a request's slow token masks."
    )
