"""Turns the values that vLLM and LMDeploy take into ours."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vl_engine.config.declaration import integer, json_object, switch, text, words
from vl_engine.sampling_params import MAX_LOGPROBS, NEUTRAL

# Values of our own settings that are read as the default: the values, and why.
DEFAULT_SPELLINGS = {
    "max_model_len": (
        ("auto", "-1"),
        "Start-up takes the model's own context or, if that does not fit, the longest that does.",
    ),
    "attention_backend": (
        ("flashinfer", "xformers", "torch_sdpa", "flex_attention", "tree_attn", "rocm_attn", "rocm_aiter_fa"),
        "Start-up takes the fastest attention kernels that pass its self-test.",
    ),
    "load_format": (
        ("runai_streamer", "fastsafetensors", "instanttensor", "npcache"),
        "The same files are read by memory mapping.",
    ),
    "kv_cache_dtype": (("bfloat16", "float16"), "The cache has the type that --dtype sets."),
    "chat_template": (("qwen2-vl", "qwen2d5-vl", "qwen2d5", "qwen"), "The checkpoint's own template is used."),
}


def _media_limits(value: Any) -> dict[str, Any]:
    """vLLM also takes audio, and a count beside sizes that only guide its memory profiling."""
    items = json_object(value).items() if "=" not in str(value) else (pair.split("=") for pair in value.split(","))
    counts = {kind.strip(): limit.get("count") if isinstance(limit, Mapping) else limit for kind, limit in items}
    counts.pop("audio", None)
    return {"limit_mm_per_prompt": counts}


def _structured_outputs(value: Any) -> dict[str, Any]:
    given = json_object(value).items()
    return {"structured_outputs_config": {key: item for key, item in given if item and key != "reasoning_parser"}}


def _generation_folder(value: Any) -> dict[str, Any]:
    if value == "lmdeploy":
        return {"generation_config": "neutral"}
    try:
        raw = json_object(json.loads((Path(text(value)).expanduser() / "generation_config.json").read_bytes()))
    except (OSError, ValueError):
        raise ValueError("must be auto, neutral, or a folder with a valid generation_config.json") from None
    defaults = {name: raw[name] for name in (*NEUTRAL, "max_new_tokens", "eos_token_id") if raw.get(name) is not None}
    greedy = {"temperature": 0} if raw.get("do_sample") is False else {}
    return {"generation_config": "neutral", "override_generation_config": defaults | greedy}


# Tried on a value that the setting's own parser refuses: what is accepted, and the function that rewrites it.
OTHER_FORMS: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "limit_mm_per_prompt": ('`{"image": {"count": 5}}`, and a limit for `audio`', _media_limits),
    "structured_outputs_config": (
        "`reasoning_parser`, and vLLM's other keys if they are off or empty",
        _structured_outputs,
    ),
    "generation_config": ("`lmdeploy`, or a folder with a generation_config.json", _generation_folder),
}


def rope_scaling(value: Any) -> dict[str, Any]:
    return {"hf_overrides": {"rope_scaling": json_object(value)}}


def rope_theta(value: Any) -> dict[str, Any]:
    try:
        return {"hf_overrides": {"rope_theta": float(value)}}
    except (TypeError, ValueError):
        raise ValueError("must be a number") from None


def speculative_key(key: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {"speculative_config": {key: value}}


def hub_token(value: Any) -> dict[str, Any]:
    """True asks for the token that the hub's client has stored, which it uses anyway. In a config file it is text."""
    return {} if str(value).lower() in ("true", "false") else {"HF_TOKEN": text(value)}


def traces_endpoint(value: Any) -> dict[str, Any]:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")  # vLLM's default
    return {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": text(value), "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol}


def ssl_from_environment(_: Any) -> dict[str, Any]:
    if not (os.environ.get("SSL_KEYFILE") and os.environ.get("SSL_CERTFILE")):
        raise ValueError("needs the environment variables SSL_KEYFILE and SSL_CERTFILE")
    return {"ssl_keyfile": os.environ["SSL_KEYFILE"], "ssl_certfile": os.environ["SSL_CERTFILE"]}


def task(value: Any) -> dict[str, Any]:
    conversions = {"embed": "embed", "embedding": "embed", "score": "classify", "classify": "classify"}
    if value in conversions:
        return {"convert": conversions[value]}
    if value not in ("auto", "generate"):
        raise ValueError("must be auto, generate, embed or score")
    return {"runner": value}


def model_format(value: Any) -> dict[str, Any]:
    return {} if value == "hf" else {"quantization": value}


def cache_policy(value: Any) -> dict[str, Any]:
    types = {"0": "auto", "none": "auto"} | dict.fromkeys(("8", "int8", "16", "fp8", "17", "fp8_e5m2"), "int8")
    if str(value).lower() not in types:
        raise ValueError("must be 0 or 8: there is no KV cache of fewer than 8 bits")
    return {"kv_cache_dtype": types[str(value).lower()]}


def asynchronous(value: Any) -> dict[str, Any]:
    return {"async_scheduling": switch(value)}


def logits_processors(value: Any) -> dict[str, Any]:
    """`LLM` is given classes, and the command line their names."""
    for each in value if isinstance(value, list | tuple) else words(value):
        if not getattr(each, "__module__", str(each)).startswith("mineru_vl_utils"):
            raise ValueError("may name only MinerU's, whose work is built in: no plug-in code is loaded")
    return {}


def logprobs_limit(value: Any) -> dict[str, Any]:
    if str(value) == "-1" or integer(0)(value) > MAX_LOGPROBS:
        raise ValueError(f"must be from 0 to {MAX_LOGPROBS}, the most that a request can get")
    return {}


def disable_any_whitespace(_: Any) -> dict[str, Any]:
    return {"structured_outputs_config": {"disable_any_whitespace": True}}


def disable_additional_properties(_: Any) -> dict[str, Any]:
    return {"structured_outputs_config": {"disable_additional_properties": True}}
