"""What to tell a client that calls a route of OpenAI's, vLLM's or LMDeploy's that is not served."""

_STATELESS = "This server stores nothing: keep the conversation, and send all of it in `input`."

# By the start of the path.
_ADVICE = {
    ("/v1/chat/completions/batch", "/v1/messages/batches"): "Send each request by itself, or use `vl-serve batch`.",
    ("/v1/chat/completions/render", "/v1/completions/render", "/v1/messages/render", "/v1/responses/render"): (
        "Use /tokenize, or return_token_ids."
    ),
    ("/inference/v1/generate",): "Send token ids as the prompt of /v1/completions, with multi_modal_data.",
    ("/generative_scoring",): "Use logprob_token_ids in /v1/completions.",
    ("/load", "/server_info"): "Use /metrics.",
    ("/reset_",): "Send a new cache_salt to start from an empty cache.",
    ("/sleep", "/wake_up", "/is_sleeping", "/pause", "/resume", "/update_weight", "/collective_rpc"): (
        "Weights are loaded once. Start again to change them, or load a LoRA adapter."
    ),
    ("/v1/responses/", "/v1/conversations", "/v1/chat/completions/", "/v1/threads", "/v1/assistants"): _STATELESS,
    ("/v1/files", "/v1/uploads", "/v1/batches"): "Send images as data URLs, and run batch files with `vl-serve batch`.",
    ("/pooling", "/classify", "/embed", "/v1/embed", "/api/embed"): (
        "Use /v1/embeddings or Cohere's /v2/embed for vectors, and /score for a reranker's scores."
    ),
    ("/v1/audio", "/v1/images", "/v1/videos", "/v1/realtime", "/v1/moderations"): (
        "This model reads text, images and video, and writes text: use /v1/chat/completions."
    ),
    ("/cohere/", "/api/chat", "/api/generate", "/v1/chat/interactive", "/generate", "/invocations"): (
        "This server speaks OpenAI's protocol: use /v1/chat/completions."
    ),
    ("/v1/encode", "/v1/tokenize"): "Use /tokenize.",
    ("/v1/detokenize",): "Use /detokenize.",
    ("/ping", "/healthz", "/ready", "/v1/health"): "Use /health.",
    ("/version", "/docs"): "GET /openapi.json has the version and the schemas.",
    ("/v1/v1/",): "The base URL must end in /v1 once.",
}


def advice(path: str) -> str:
    return next((text for starts, text in _ADVICE.items() if path.startswith(starts)), "")
