# The same application on a CPU, with a small trained model: serve run configs/smolvlm.yaml
proxy_location: EveryNode

http_options:
  host: 127.0.0.1
  port: 8000

# Serve's fastest mode that opens no further port. The controller and the replicas must agree on it.
controller_options:
  runtime_env:
    env_vars: &serve_mode
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      RAY_SERVE_ENABLE_DIRECT_INGRESS: "0"
      RAY_SERVE_PROXY_USE_GRPC: "1"  # the first variable does not reach this one
      RAY_SERVE_LOG_TO_STDERR: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "2147483647"

applications:
  - name: vl-serve
    route_prefix: /
    import_path: vl_serve.app:build
    runtime_env:
      env_vars: *serve_mode
    # Any setting in docs/configuration.md. API keys come from VL_SERVE_API_KEY, since Serve logs this file.
    args:
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      device: cpu
      kv_cache_memory_bytes: 1GiB
      mm_processor_kwargs: {"size": {"longest_edge": 1024}}  # at most 5 tiles a picture, in place of 17
      limit_mm_per_prompt: {"image": 2, "video": 0}
    deployments:
      - name: ingress
        num_replicas: 1
        ray_actor_options:
          num_cpus: 0
      - name: engine
        num_replicas: 1
        ray_actor_options:
          num_cpus: 0
          num_gpus: 0
