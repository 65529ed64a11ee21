"""The engine's settings."""

from dataclasses import MISSING, dataclass
from typing import Any, Self

from vl_engine.config import speculative
from vl_engine.config.declaration import (
    integer,
    json_object,
    loop_rule,
    number,
    one_of,
    sampling_default,
    setting,
    switch,
    table,
    text,
)
from vl_engine.config.input_settings import InputSettings
from vl_engine.config.lora_settings import LoraSettings
from vl_engine.sampling_params import NEUTRAL

# vLLM names its kernel as well as the format.
_QUANTIZATION_SYNONYMS = {
    "none": "auto",
    "awq_marlin": "awq",
    "auto_awq": "awq",
    "gptq_marlin": "gptq",
    "auto_gptq": "gptq",
    "auto_round": "auto-round",
    "inc": "auto-round",
    "compressed_tensors": "compressed-tensors",
}


def _token_ids(value: Any) -> list[int]:
    return list(map(integer(0), value if isinstance(value, list | tuple) else [value]))


@dataclass(frozen=True, kw_only=True)
class EngineSettings(LoraSettings, InputSettings):
    model: str = setting(MISSING, text, "A hub id, a folder, `s3://bucket/folder`, or `demo`.")
    revision: str | None = setting(None, text, "The hub branch, tag or commit.")
    download_retry_s: float | None = setting(
        None, number(), "How long a failing download of the model is retried. Default: 60; in a Serve config, a day."
    )
    download_dir: str | None = setting(
        None, text, "Where downloaded files are kept. Default: the hub's own cache; for S3, `$XDG_CACHE_HOME/vl-serve`."
    )
    hf_overrides: dict[str, Any] = setting(
        {}, json_object, "Changes to the checkpoint's config.json, as JSON: `rope_scaling` turns YaRN on."
    )
    runner: str = setting(
        "auto",
        one_of("auto", "generate", "pooling"),
        "`pooling` serves [embeddings or reranking](api.md#embeddings-and-reranking). `auto` follows the checkpoint.",
    )
    convert: str = setting(
        "auto",
        one_of("auto", "embed", "classify", none="auto"),
        "`embed` or `classify` (reranking), for a checkpoint that does not show which it is for.",
    )
    pooler_config: dict[str, Any] = setting(
        {},
        table(
            dimensions=integer(),
            **dict.fromkeys(("use_activation", "normalize", "apply_chat_template"), switch),
            **dict.fromkeys(("add_generation_prompt", "add_special_tokens"), switch),
            **dict.fromkeys(("pooling_type", "seq_pooling_type"), one_of("last")),
            task=one_of("embed", "classify"),
        ),
        "Defaults for embeddings and scores, as JSON: `dimensions`, `use_activation`, `apply_chat_template`, "
        "`add_generation_prompt` and `add_special_tokens`.",
        "--override-pooler-config",
    )
    trust_remote_code: bool = setting(False, switch, "Accepted and unused: a checkpoint's code is never run.")
    load_format: str = setting(
        "auto",
        one_of("auto", "dummy", safetensors="auto", pt="auto", hf="auto"),
        "`dummy` makes random weights, for benchmarks.",
    )
    device: str = setting("auto", one_of("auto", "cuda", "cpu"), "`auto` takes a GPU if there is one.")
    dtype: str = setting(
        "auto",
        one_of(
            "auto", "bfloat16", "float16", "float32", half="float16", float="float32", bf16="bfloat16", fp16="float16"
        ),
        "`auto` is float32 on a CPU. On a GPU it is the checkpoint's type, or bfloat16 if the weights are quantised.",
    )
    quantization: str = setting(
        "auto",
        one_of("auto", "fp8", "awq", "gptq", "auto-round", "compressed-tensors", **_QUANTIZATION_SYNONYMS),
        "`auto` follows the checkpoint. `fp8` also rounds an unquantised one as it loads. The others only check it.",
        "-q",
    )
    kv_cache_dtype: str = setting(
        "auto",
        one_of("auto", "int8", fp8="int8", fp8_e4m3="int8", fp8_e5m2="int8"),
        "`int8` holds nearly twice the tokens of a 16-bit cache. `fp8` gives the same, as true FP8 ruins Qwen's keys.",
    )
    generation_config: str = setting(
        "auto",
        one_of("auto", "neutral", vllm="neutral"),
        "`auto` takes sampling defaults from generation_config.json; `neutral` takes only its end tokens.",
    )
    override_generation_config: dict[str, Any] = setting(
        {},
        table(**{name: sampling_default(name) for name in NEUTRAL}, max_new_tokens=integer(), eos_token_id=_token_ids),
        "Sampling defaults that replace the checkpoint's, such as `temperature`. `max_new_tokens` caps every answer, "
        "and `eos_token_id` replaces its list of end tokens.",
    )
    repetition_detection: dict[str, int] | None = setting(
        None,
        loop_rule,
        "Ends [answers that loop](api.md#loops), unless a request says otherwise: `true`, or vLLM's fields as JSON.",
    )
    enable_reasoning: bool = setting(
        True, switch, "Takes [reasoning](api.md#reasoning) apart after a prompt that ends in `<think>`."
    )
    seed: int | None = setting(None, integer(0), "Seeds the requests that bring no seed, in order of arrival.")
    max_model_len: int | None = setting(
        None,
        integer(2),
        "The most tokens in a prompt plus its answer. Default: the model's own, or the most that fits in memory.",
        "--session-len",
    )
    max_num_seqs: int = setting(256, integer(), "The most sequences that run at once.", "--max-batch-size")
    max_num_batched_tokens: int | None = setting(
        None,
        integer(),
        "The decoder's budget for one step. Default: 8192; 2048 on a GPU of up to 32 GiB; 1024 on a CPU.",
    )
    max_num_batched_patches: int | None = setting(
        None,
        integer(4),
        "The vision encoder's budget for one step; a larger image takes several steps. "
        "A patch of an image above 4,096 patches counts for more, as attention makes it cost more. "
        "Default: four times the default token budget.",
    )
    gpu_memory_utilization: float | None = setting(
        None,
        number(at_most=1),
        "The share of a GPU's memory for weights, activations and caches together. Default: one request of full "
        "length must fit in 0.9, and the KV cache then takes all that the warm-up leaves free, less 256 MiB.",
    )
    cache_max_entry_count: float | None = setting(
        None,
        number(at_most=1),
        "LMDeploy's way to size the KV cache: its share of the GPU memory that the weights leave free.",
    )
    kv_cache_memory_bytes: int | None = setting(
        None, integer(), "The size of each rank's KV cache; overrides the two shares. Default on a CPU: up to 4 GiB."
    )
    mm_embedding_cache_bytes: int | None = setting(
        None,
        integer(0),
        "Each rank's cache of image and video embeddings. Default: 1 GiB; 256 MiB on a GPU of up to 32 GiB.",
    )
    enable_prefix_caching: bool = setting(True, switch, "Reuses the KV pages of prompts that begin alike.")
    enable_speculation: bool = setting(
        True, switch, "Checks several guessed tokens in one step, wherever that is measured to pay."
    )
    speculative_config: dict[str, Any] = setting(
        {},
        speculative.speculative_config,
        "vLLM's bounds on [speculation](serving.md#speculative-decoding), as JSON. `method` is `ngram`, `mtp`, or "
        "`suffix`, which also drafts from earlier answers and is the default in `LLM` and batch jobs.",
        "-sc",
    )
    enforce_eager: bool = setting(False, switch, "Turns CUDA graphs off.")
    attention_backend: str = setting(
        "auto",
        one_of("auto", "triton", "flash", "cudnn", "reference", triton_attn="triton", flash_attn="flash"),
        "Pins the attention kernels. `auto` takes the fastest that pass the self-test on this card.",
    )
    async_scheduling: bool | None = setting(
        None, switch, "Plans each step while the one before it runs. Default: on with a GPU."
    )
    tensor_parallel_size: int = setting(1, integer(), "The GPUs that share one copy of the decoder.", "-tp", "--tp")
    enable_expert_parallel: bool = setting(
        False,
        switch,
        "Gives each rank whole experts. By default each has a part of every expert, if quantisation allows.",
        "-ep",
    )
    mm_encoder_tp_mode: str = setting(
        "data",
        one_of("data", "weights"),
        "`data` gives every rank the whole vision encoder and deals out the images; `weights` shards it.",
    )
    stall_timeout_s: float | None = setting(
        None, number(), "A step that takes longer fails the health check. Default: 60 on a GPU, 600 on a CPU."
    )

    def for_single_owner(self) -> Self:
        """For a script or a batch job. Its requests are all one person's, so they may draft from each other."""
        return self.replace(speculative_config={"method": "suffix"} | self.speculative_config)
