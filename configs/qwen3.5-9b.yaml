# Qwen3.5-9B, a replica on each GPU of 48 GB or more: serve run configs/qwen3.5-9b.yaml
proxy_location: EveryNode

http_options:
  host: 0.0.0.0  # other machines are answered only with VL_SERVE_API_KEY set, or allow_unauthenticated under args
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
      model: Qwen/Qwen3.5-9B
      max_model_len: 65536
      max_num_seqs: 64  # each keeps a state of 49 MiB; the other states keep prefixes for reuse
      limit_mm_per_prompt: {"image": 32, "video": 1}
      target_queue_delay_s: 2
    deployments:
      - name: ingress
        ray_actor_options:
          num_cpus: 1
          label_selector: {vl-serve/role: "!engine"}  # keeps it off the nodes labelled for engines, if there are any
        graceful_shutdown_timeout_s: 600
        autoscaling_config:
          min_replicas: 2
          max_replicas: 4
          target_ongoing_requests: 256
      - name: engine
        ray_actor_options:
          num_cpus: 2
          num_gpus: 1
        graceful_shutdown_timeout_s: 30  # streams still running after this move to another replica
        max_surge_percent: 25  # an update starts a replica before it stops one; with no GPU to spare, set 0
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          policy: {policy_function: "vl_serve.fleet.autoscaler:policy"}
          metrics_interval_s: 1
          look_back_period_s: 4
          upscale_delay_s: 0
          downscale_delay_s: 300
