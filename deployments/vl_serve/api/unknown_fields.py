"""What becomes of a top-level field that is not declared: it is ignored, unless it looks like a mistake."""

import difflib
import logging
from collections.abc import Collection, Sequence
from urllib.parse import quote

logger = logging.getLogger(__name__)

HEADER = "x-ignored-fields"
MOST_IGNORED = 64  # in a request

_LONGEST_NAME = 40  # characters, in the header and the log
_MOST_LOGGED = 1024
_logged: set[str] = set()

MEDIA_FIELDS = ("images", "image_url", "image_data", "video_data", "multi_modal_data")
# Other servers' and libraries' options. To ignore one would be to give another answer than its sender expects.
FOREIGN_OPTIONS = {
    **dict.fromkeys(("max_output_tokens", "max_new_tokens", "max_length", "num_predict", "n_predict"), "max_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_words"), "stop"),
    **dict.fromkeys(("temp", "do_sample"), "temperature"),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "structural_tag", "format"), "structured_outputs"),
    **dict.fromkeys(("guided_decoding", "guided_whitespace_pattern"), "structured_outputs"),
    **dict.fromkeys(("num_beams", "num_return_sequences"), "n"),
    **dict.fromkeys(("system", "system_prompt", "instructions"), "a message with the role system"),
    **dict.fromkeys(MEDIA_FIELDS, "an image in a message's content"),
    **dict.fromkeys(
        ("extra_body", "sampling_params", "generation_config", "options", "parameters"), "its fields at the top level"
    ),
    **dict.fromkeys(("min_pixels", "max_pixels", "fps"), "mm_processor_kwargs"),
    **dict.fromkeys(("input_ids", "prompt_token_ids"), "the prompt and multi_modal_data of /v1/completions"),
    **dict.fromkeys(("messages", "tools", "logprobs", "top_logprobs"), "/v1/chat/completions"),
    "repeat_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "vllm_xargs.no_repeat_ngram_size, which leaves the prompt out",
    "random_seed": "seed",
    "bad_words_ids": "bad_words",
}


def intended_field(name: str, known: Collection[str]) -> str | None:
    """The field for which `name` looks like a slip: in another case, with a typo, or with a letter or two more."""
    typed = name[: 2 * _LONGEST_NAME].strip().lower().replace("-", "_")
    close = difflib.get_close_matches(typed, known, n=1, cutoff=0.81)
    # A short name with one letter wrong, or two swapped, is not close by that measure.
    close += [field for field in sorted(known) if len(field) > 3 and _has_one_typo(typed, field)]
    return next(iter(close), typed if typed in known else None)


def _has_one_typo(typed: str, field: str) -> bool:
    if len(typed) != len(field):
        return False
    wrong = sum(a != b for a, b in zip(typed, field, strict=True))
    return (wrong == 1 and len(field) > 4) or (wrong == 2 and sorted(typed) == sorted(field))


def log_once(names: Sequence[str]) -> None:
    for name in map(_printable, names):
        if name not in _logged and len(_logged) < _MOST_LOGGED:
            _logged.add(name)
            logger.warning("A request has the unknown field %s, which is ignored. This is logged once.", name)


def headers(names: Sequence[str]) -> dict[str, str]:
    return {HEADER: ", ".join(_printable(name)[:_LONGEST_NAME] for name in names)} if names else {}


def _printable(name: str) -> str:
    return quote(name[:_LONGEST_NAME], safe="") or '""'
