# What the Serve config asks for, and the pods that follow from it. One pod holds one replica.

locals {
  config_text = trimprefix(file(var.serve_config), "\uFEFF")
  config      = yamldecode(local.config_text)
  args        = { for key, value in try(local.config.applications[0].args, {}) : replace(key, "-", "_") => value }
  deployments = { for deployment in try(local.config.applications[0].deployments, []) : deployment.name => deployment }
  port        = try(local.config.http_options.port, 8000)
  gpus        = try(tonumber(coalesce(local.args.tensor_parallel_size)), 1)

  # A missing maximum or CPU count is refused in manifests.tf.
  replicas = {
    for role in ["ingress", "engine"] : role => {
      min     = try(local.deployments[role].autoscaling_config.min_replicas + 0, local.deployments[role].num_replicas + 0, 1)
      max     = try(local.deployments[role].autoscaling_config.max_replicas + 0, local.deployments[role].num_replicas + 0, null)
      cpus    = try(local.deployments[role].ray_actor_options.num_cpus + 0, 0)
      drain_s = try(local.deployments[role].graceful_shutdown_timeout_s + 0, 30)
    }
  }

  # Serve's proxy drains for at least 30 s besides.
  drain_s = ceil(max(local.replicas.ingress.drain_s, local.replicas.engine.drain_s)) + 30

  object_store_gib = 2
  nccl_gib         = local.gpus

  # A worker's extra CPU is for the raylet and Serve's proxy. Shared memory counts against memory_gib.
  pods = {
    head = { cpus = 2, memory_gib = 8, gpus = 0, min = 1, max = 1 }
    ingress = {
      cpus       = ceil(local.replicas.ingress.cpus) + 1
      memory_gib = 8
      gpus       = 0
      min        = local.replicas.ingress.min
      max        = coalesce(local.replicas.ingress.max, 1)
    }
    engine = {
      cpus       = ceil(local.replicas.engine.cpus) + 1
      memory_gib = 8 + 16 * local.gpus
      gpus       = local.gpus
      min        = local.replicas.engine.min
      max        = coalesce(local.replicas.engine.max, 1)
    }
  }
  autoscaler = { cpus = 0.5, memory_gib = 0.5 } # a second container in the head's pod
}
