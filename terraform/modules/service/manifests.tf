# All that the module installs. Only main.tf needs a provider, so deployments/k8s/render.py runs the rest by itself.

locals {
  # As text, so that Helm does not round the numbers through floats.
  manifests = concat(
    [for each in [local.ray_service, local.service_account, local.service, local.network_policy] : yamlencode(each)],
    [for budget in local.disruption_budgets : yamlencode(budget)],
    var.monitor_labels == null ? [] : [for each in [local.service_monitor, local.ray_monitor, local.alert_rules] : yamlencode(each)],
    var.extra_manifests,
  )
}

output "manifests" {
  description = "The Kubernetes objects, each as YAML."
  value       = local.manifests

  precondition {
    condition     = alltrue([for replicas in local.replicas : replicas.max != null])
    error_message = "${var.serve_config} must give the deployments ingress and engine each an autoscaling_config.max_replicas, or a number as num_replicas: the node groups' bounds follow from them."
  }
  precondition {
    condition     = alltrue([for replicas in local.replicas : replicas.cpus > 0])
    error_message = "${var.serve_config} must give each deployment a num_cpus above 0, or Ray would put its replicas on the head."
  }
  precondition {
    condition     = contains(["!engine", "ingress"], try(local.deployments.ingress.ray_actor_options.label_selector["vl-serve/role"], ""))
    error_message = "In ${var.serve_config}, the ingress's ray_actor_options need label_selector: {vl-serve/role: \"!engine\"}, or it may take an engine's place on a GPU pod."
  }
  precondition {
    condition     = try(local.deployments.engine.ray_actor_options.num_gpus + 0, local.gpus) == local.gpus
    error_message = "In ${var.serve_config}, the engine's num_gpus must equal tensor_parallel_size, which is ${local.gpus}."
  }
  precondition {
    condition     = try(local.config.http_options.host, "0.0.0.0") == "0.0.0.0" && try(local.config.proxy_location, "EveryNode") == "EveryNode"
    error_message = "${var.serve_config} must leave http_options.host at 0.0.0.0 and proxy_location at EveryNode, or the Service cannot reach the ingress pods."
  }
}
