"""What becomes of each flag of `vllm serve` and `lmdeploy serve api_server` that is not a setting of ours.

It covers vLLM 0.32, LMDeploy 0.18 and the flags that they have had since Qwen2-VL appeared. The command line,
`LLM(...)` and `--help=all` read it. A setting of the same name always wins over a row here.
"""

from vl_engine.config import peer_values as values
from vl_engine.config.peer_rules import PeerFlag, Rule, ignored, refused, renamed, translated
from vl_engine.sampling_params import MAX_LOGPROBS

_TRANSLATED = (
    renamed("gpu-memory-utilization", "device-memory-utilization="),
    renamed("lora-modules", "adapters=..."),
    renamed("kv-cache-memory-bytes", "kv-cache-memory="),
    renamed("max-num-batched-tokens", "max-prefill-token-num="),
    renamed("max-waiting-requests", "max-num-queued-reqs="),
    renamed("enforce-eager", "eager-mode"),
    renamed("allowed-origins", "allow-origins=..."),
    translated("`--async-scheduling`, with 1 or 0", "async=", values.asynchronous),
    translated("That key of `--hf-overrides`", "rope-scaling=", values.rope_scaling),
    translated("That key of `--hf-overrides`", "rope-theta=", values.rope_theta),
    translated(
        "`--limit-mm-per-prompt image=0,video=0`",
        "language-model-only disable-vision-encoder",
        lambda _: {"limit_mm_per_prompt": {"image": 0, "video": 0}},
    ),
    translated("`--quantization`; `hf` means none", "model-format=", values.model_format),
    translated(
        "`--kv-cache-dtype`: 0 is `auto`, and each 8-bit policy is `int8`", "quant-policy=", values.cache_policy
    ),
    translated("`--ssl-keyfile $SSL_KEYFILE --ssl-certfile $SSL_CERTFILE`", "ssl", values.ssl_from_environment),
    translated(
        "Nothing for MinerU's, since `no_repeat_ngram_size` is built in; any other is refused",
        "logits-processors=...",
        values.logits_processors,
    ),
    translated("`HF_TOKEN`", "hf-token=", values.hub_token),
    translated("`OTEL_EXPORTER_OTLP_TRACES_ENDPOINT`, by gRPC", "otlp-traces-endpoint=", values.traces_endpoint),
    translated(f"Nothing, up to {MAX_LOGPROBS}; more is refused", "max-logprobs=", values.logprobs_limit),
    translated(
        "That key of `--structured-outputs-config`",
        "guided-decoding-disable-any-whitespace",
        values.disable_any_whitespace,
    ),
    translated(
        "That key of `--structured-outputs-config`",
        "guided-decoding-disable-additional-properties",
        values.disable_additional_properties,
    ),
    *(
        translated(f"`--speculative-config.{key}`", flags, values.speculative_key(key))
        for key, flags in (
            ("method", "spec-method="),
            ("model", "speculative-model= spec-model="),
            ("num_speculative_tokens", "num-speculative-tokens= spec-tokens="),
            ("prompt_lookup_min", "ngram-prompt-lookup-min="),
            ("prompt_lookup_max", "ngram-prompt-lookup-max="),
            ("disable_by_batch_size", "speculative-disable-by-batch-size="),
        )
    ),
)

_IGNORED = (
    ignored(
        "That is always on.",
        """enable-auto-tool-choice exclude-tools-when-tool-choice-none enable-chunked-prefill enable-abort-handling
        enable-prompt-tokens-details enable-request-id-headers scheduler-reserve-full-isl
        enable-tokenizer-info-endpoint""",
    ),
    ignored(
        "Reasoning comes apart from the answer whenever the chat template ends in `<think>`.",
        "reasoning-parser=",
    ),
    ignored("A request's `priority` always counts.", "scheduling-policy="),
    ignored("There is one engine.", "backend= model-impl="),
    ignored(
        "The log has one line for each request, and never a prompt or an answer.",
        """disable-log-requests enable-log-requests disable-log-stats enable-log-outputs enable-log-deltas max-log-len=
        log-level= uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= log-config-file=
        logging-config= log-error-stack aggregate-engine-logging enable-logging-iteration-details use-tqdm-on-load
        jit-monitor-mode= jit-monitor-verbose fail-on-environ-validation""",
    ),
    ignored(
        "The metrics are a fixed set, always at /metrics.",
        """enable-metrics disable-metrics show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample=
        cudagraph-metrics enable-mfu-metrics custom-histogram-buckets= enable-per-request-metrics
        enable-server-load-tracking enable-mm-processor-stats collect-detailed-traces=... enable-layerwise-nvtx-tracing
        profiler-config= ray-workers-use-nsight""",
    ),
    ignored(
        "KV pages hold 16 tokens, and a preempted request is computed again, not swapped out.",
        """swap-space= preemption-mode= block-size= cache-block-seq-len= kernel-block-size= use-v2-block-manager
        prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit= watermark= kv-offloading-size=
        kv-offloading-backend= disable-hybrid-kv-cache-manager enable-cumem-allocator""",
    ),
    ignored(
        "A step is bounded by --max-num-seqs, --max-num-batched-tokens and --max-num-batched-patches.",
        """max-num-scheduled-tokens= max-num-active-seqs= max-num-partial-prefills= max-long-partial-prefills=
        long-prefill-token-threshold= long-prefill-token-threshold-adaptive disable-chunked-mm-input
        prefill-schedule-interval= num-scheduler-steps= multi-step-stream-outputs scheduler-delay-factor=
        num-lookahead-slots= disable-async-output-proc num-tokens-per-iter= max-prefill-iters= vision-max-batch-size=
        performance-mode= stream-interval=""",
    ),
    ignored(
        "Waiting work is bounded by --max-queue-delay-s and --max-waiting-requests.",
        "max-concurrent-requests= max-num-queued-tokens=",
    ),
    ignored(
        "Start-up chooses the kernels and the sizes of CUDA graphs; --enforce-eager turns graphs off.",
        """compilation-config= optimization-level= cudagraph-capture-sizes=... cuda-graph-sizes=...
        max-cudagraph-capture-size= max-seq-len-to-capture= max-context-len-to-capture=
        cudagraph-capture-batch-sizes=... piecewise-cudagraph-max-tokens= attention-config= kernel-config=
        ir-op-priority= linear-backend= enable-flashinfer-autotune disable-cascade-attn mm-encoder-attn-backend=
        override-attention-dtype= use-fp64-gumbel additional-config=""",
    ),
    ignored(
        "Ranks are child processes of their replica, and start-up chooses how they communicate.",
        """distributed-executor-backend= worker-use-ray engine-use-ray disable-custom-all-reduce communicator=
        master-addr= master-port= dist-init-addr= distributed-timeout-seconds= cpu-distributed-timeout-seconds=
        numa-bind numa-bind-nodes=... numa-bind-cpus=... enable-batch-sharded-sampling enable-shm-tensor-arena
        enable-hc-sp""",
    ),
    ignored(
        "Ray Serve runs the replicas behind one ingress, and restarts those that fail.",
        """api-server-count= -api-process-count= -api-process-rank= data-parallel-backend= data-parallel-size-local=
        data-parallel-address= data-parallel-rpc-port= data-parallel-supervisor-port= dp-supervisor-probe-interval-s=
        dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= dp-sync-interval=
        disable-nccl-for-dp-synchronization disable-frontend-multiprocessing enable-fault-tolerance
        fault-tolerance-config=""",
    ),
    ignored(
        "Media are decoded in threads, and --mm-embedding-cache-bytes sizes the cache of their embeddings.",
        """mm-processor-cache-gb= disable-mm-preprocessor-cache mm-processor-cache-type= mm-hasher-algorithm=
        mm-shm-cache-max-object-size-mb= mm-tensor-ipc= mm-processor-device= mm-ipc-gpu-memory-gb=
        mm-device-do-normalize skip-mm-profiling enable-multimodal-encoder-data-parallel""",
    ),
    ignored(
        "The tokenizer always runs, in threads.",
        """skip-tokenizer-init tokenizer-pool-size= tokenizer-pool-type= tokenizer-pool-extra-config=
        renderer-num-workers=""",
    ),
    ignored(
        "Only the checkpoint's configs and weights are read, and its code is never run.",
        """code-revision= ignore-patterns=... max-parallel-loading-workers= model-loader-extra-config=
        pt-load-map-location= safetensors-load-strategy= safetensors-prefetch-num-threads=
        safetensors-prefetch-block-size= allow-deprecated-quantization""",
    ),
    ignored(
        "The HTTP server is not tunable in this way, uses no cookies, and always describes itself at /openapi.json.",
        """allow-credentials disable-fastapi-docs enable-offline-docs h11-max-incomplete-event-size=
        h11-max-header-count= sse-keep-alive-interval= fingerprint-mode= fingerprint-value=""",
    ),
    ignored(
        "A request that needs it is refused by name, and no other is affected.",
        """trust-request-chat-template allow-terminate-by-client enable-scale-out
        logits-processor-pattern=""",
    ),
    ignored(
        "A request may always send `mm_processor_kwargs`, up to the server's `max_pixels`.", "trust-request-mm-kwargs"
    ),
    ignored("A batch job writes its results as they come, and serves no metrics.", "output-tmp-dir= url="),
    ignored(
        "Recurrent states are kept in float32, and saved where requests branch.",
        """mamba-backend= mamba-config= mamba-ssu-algorithm= mamba-block-size= mamba-cache-dtype= mamba-ssm-cache-dtype=
        mamba-cache-mode= mamba-cache-philox-rounds= enable-mamba-cache-stochastic-rounding
        enable-mamba-shared-prefix-checkpoint use-replayssm replayssm-buffer-len= prefix-cache-state-budget=
        prefix-cache-decode-state-interval= gdn-prefill-backend=""",
    ),
    ignored(
        "It concerns other kinds of model.",
        """kda-prefill-backend= kda-decode-backend=
        sparse-indexer-topk-backend= disable-sliding-window swa-bounded-replay kv-sharing-fast-prefill
        dllm-block-length= dllm-unmasking-strategy= dllm-denoising-steps= dllm-confidence-threshold= diffusion-config=
        engram-config= enable-flash-late-interaction cohere-is-reasoning-model cohere-format=
        anthropic-disabled-thinking-effort= override-neuron-config= aux-output-config=""",
    ),
    ignored(
        "It only tunes a feature that is off.",
        """enable-mixed-moe-lora-format enable-moe-shared-loras max-lora-cls-labels= max-prompt-adapters=
        max-prompt-adapter-token= speculative-num-draft-tokens= speculative-dflash-block-size=
        speculative-model-quantization= speculative-draft-tensor-parallel-size= speculative-max-model-len=
        speculative-disable-mqa-scorer spec-decoding-acceptance-method= typical-acceptance-sampler-posterior-threshold=
        typical-acceptance-sampler-posterior-alpha= disable-logprobs-during-spec-decoding
        per-request-spec-decode-metrics= offload-backend= offload-num-in-group= offload-prefetch-step=
        offload-params=... cpu-offload-params=... sleep-mode-offload-cudagraph sleep-preserve-parameter-names=...
        enable-nccl-comm-suspend dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size=
        cp-kv-cache-interleave-size= video-pruning-method= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path=
        mm-encoder-fp8-scale-save-margin= ec-manager-config= migration-backend= grpc-port= interleave-mm-strings
        guided-decoding-disable-fallback""",
    ),
    ignored(
        "Every tensor of an adapter is applied, or the adapter is refused.",
        """lora-dtype= lora-extra-vocab-size= fully-sharded-loras lora-target-modules=... enable-tower-connector-lora
        specialize-active-lora enable-lora-bias""",
    ),
    ignored("A rank reads only its own experts.", "enable-ep-weight-filter"),
    ignored("The 8-bit KV cache always finds its own scales.", "calculate-kv-scales quantization-param-path="),
    ignored("Only a server uses it.", "served-model-name=... max-waiting-requests= shutdown-timeout="),
)

_REFUSED = (
    refused(
        "List LoRA adapters with --lora-modules, and name one as a request's model.",
        """default-mm-loras= qlora-adapter-name-or-path= long-lora-scaling-factors=
        enable-prompt-adapter prompt-adapters=...""",
    ),
    refused(
        "No draft model is run. Drafts from text and an MTP head are on by default, so leave it out.",
        "speculative-algorithm= speculative-draft-model=",
    ),
    refused(
        "Spread the model with --tensor-parallel-size, and add replicas with --data-parallel-size.",
        "pipeline-parallel-size=1 decode-context-parallel-size=1 prefill-context-parallel-size=1 cp=1",
    ),
    refused("Give each rank whole experts with --tensor-parallel-size and --enable-expert-parallel.", "ep=1"),
    refused(
        "Each rank keeps one run of the experts, which are not moved or copied to balance the load. Leave it out.",
        """enable-eplb eplb-config= num-redundant-experts=0 eplb-window-size= eplb-step-interval= eplb-log-balancedness
        expert-placement-strategy=linear enable-elastic-ep elastic-ep-max-dp-size=""",
    ),
    refused(
        "Every rank of a replica sees every token, so experts need no all-to-all exchange. Leave it out.",
        """all2all-backend= moe-a2a-backend=none enable-dbo ubatch-size=0 dbo-decode-token-threshold=
        dbo-prefill-token-threshold= enable-microbatch""",
    ),
    refused("The self-test chooses the experts' kernel at start-up. Leave it out.", "moe-backend=auto"),
    refused("A token's experts are not reported.", "enable-return-routed-experts"),
    refused("One engine runs here. `vl-serve serve` runs several replicas.", "data-parallel-size=1"),
    refused(
        "For several machines, run a Serve config on a Ray cluster: see docs/deploying.md.",
        """nnodes=1 node-rank=0 headless data-parallel-rank= data-parallel-start-rank= data-parallel-hybrid-lb
        data-parallel-external-lb data-parallel-multi-port-external-lb proxy-url=""",
    ),
    refused(
        "Each replica encodes, prefills and decodes by itself. Leave it out.",
        "kv-transfer-config= kv-events-config= ec-transfer-config= mm-encoder-only role=hybrid tokens-only",
    ),
    refused(
        "Weights stay on the device. `vl-serve plan` says what would fit.", "cpu-offload-gb=0 offload-group-size=0"
    ),
    refused("Size the KV cache with --kv-cache-memory-bytes.", "num-gpu-blocks-override= num-gpu-blocks=0"),
    refused("Choose the GPUs with CUDA_VISIBLE_DEVICES.", "device-ids="),
    refused("Turn YaRN on with --hf-overrides: see docs/models.md.", "rope-scaling-factor=0"),
    translated("`--runner` and `--convert`", "task=", values.task),
    refused("Put these files in the model's folder.", "tokenizer= hf-config-path= model-weights=", same_as="model"),
    refused("The tokenizer comes from the model's --revision.", "tokenizer-revision=", same_as="revision"),
    refused("Checkpoints must be in transformers' format.", "tokenizer-mode=auto|slow|hf config-format=auto|hf"),
    refused(
        "Tool calls are read in the one of Qwen's formats that the chat template teaches. Leave it out.",
        "tool-call-parser=hermes|qwen|qwen2d5|qwen3|qwen3_coder|qwen3_xml|qwen3coder",
    ),
    refused("Set `strict` on a tool, or require a call with `tool_choice`.", "tool-strict-level=auto"),
    refused(
        "Reasoning ends at `</think>`, which a thinking budget writes by itself. Leave it out.", "reasoning-config="
    ),
    refused(
        "The template always gets a message's parts in their order. Leave it out.",
        "chat-template-content-format=auto|openai",
    ),
    refused(
        "Grammars run on llguidance, and --structured-outputs-config takes their options.",
        "guided-decoding-backend=auto|guidance|xgrammar|outlines|lm-format-enforcer",
    ),
    refused("Send `stream_options.include_usage` in each request.", "enable-force-include-usage"),
    refused("Send `return_token_ids` in each request.", "return-tokens-as-token-ids"),
    refused("Answers have the role `assistant`.", "response-role=assistant"),
    refused(
        "The sampler neither reports its masks, replays tokens nor adds a watermark. Leave it out.",
        "return-sampling-mask enable-trace-replay watermark-config=",
    ),
    refused("Send text, token ids, images or videos, not embeddings.", "enable-prompt-embeds enable-mm-embeds"),
    refused("Every token of a video is kept. Lower `fps` or `max_pixels` instead.", "video-pruning-rate=0"),
    refused(
        "Precision is set by --dtype, --quantization and --kv-cache-dtype alone.",
        "quantization-config= kv-cache-dtype-skip-layers=... mm-encoder-attn-dtype=",
    ),
    refused(
        "Weights are loaded once. Start again to change them or to free the device.",
        "enable-sleep-mode weight-transfer-config= empty-init",
    ),
    refused(
        "No plug-in code is loaded. Leave it out; middleware can run in a proxy.",
        """middleware= tool-parser-plugin= reasoning-parser-plugin= io-processor-plugin=
        tool-server= worker-cls=auto worker-extension-cls= scheduler-cls=vllm.core.scheduler.scheduler
        model-class-overrides=""",
    ),
    refused("The API is HTTP on --host and --port.", "uds= grpc"),
    refused(
        "Cross-origin access is limited by --allowed-origins alone.",
        'allowed-methods=*|["*"] allowed-headers=*|["*"] allow-methods=*... allow-headers=*...',
    ),
)

RULES = (*_TRANSLATED, *_IGNORED, *_REFUSED)
PEER_FLAGS: dict[str, tuple[PeerFlag, Rule]] = {flag.name: (flag, rule) for rule in RULES for flag in rule.flags}

SHORT_FLAGS = {
    "-O": "optimization_level",
    "-n": "nnodes",
    "-r": "node_rank",
    "-pp": "pipeline_parallel_size",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-asc": "api_server_count",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ac": "attention_config",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
}
