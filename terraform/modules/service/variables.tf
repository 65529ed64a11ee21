variable "name" {
  description = "The name of the RayService and of the Service in front of it."
  type        = string
  default     = "vl-serve"
  nullable    = false

  validation {
    condition     = can(regex("^[a-z]([a-z0-9-]{0,22}[a-z0-9])?$", var.name))
    error_message = "name must be at most 24 lower-case letters, digits and inner hyphens, and begin with a letter."
  }
}

variable "namespace" {
  description = "An existing namespace, which holds the Secret."
  type        = string
}

variable "serve_config" {
  description = "The path of a Serve config, such as configs/prod.yaml."
  type        = string

  validation {
    condition     = fileexists(var.serve_config)
    error_message = "${var.serve_config} is not a file. A relative path starts from the folder that Terraform runs in."
  }
}

variable "image" {
  description = "The image built from the project's Dockerfile, with a version tag or a digest."
  type        = string

  validation {
    condition     = can(regex("^\\S+:\\w[\\w.-]*$", var.image)) && !endswith(var.image, ":latest")
    error_message = "image needs a digest or a tag other than latest: workers that start later must run the same code as the head."
  }
}

variable "secret" {
  description = "A Secret with the key api-key, and optionally api-keys, admin-key, metrics-key, hub-token and redis-password. A new revision moves to pods that read it afresh. With monitor_labels, Prometheus sends the entry that metrics_key names."
  type        = object({ name = string, revision = optional(string, "0"), metrics_key = optional(string, "metrics-key") })
}

variable "env" {
  description = "Further environment variables for every Ray pod, such as OTEL_EXPORTER_OTLP_ENDPOINT."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "install_operator" {
  description = "False where a KubeRay operator of version 1.7 or later already watches the namespace."
  type        = bool
  default     = true
  nullable    = false
}

variable "extra_manifests" {
  description = "Further objects, as YAML, to install with the Service: an Ingress or a route that leads to it, say."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "cpu_node_selector" {
  description = "The labels of the nodes for the head and the ingress."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "gpu_node_selector" {
  description = "The labels of the nodes for the engines, whose pods tolerate the taint nvidia.com/gpu."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "tolerations" {
  description = "Further taints that every Ray pod tolerates."
  type        = list(object({ key = string, operator = optional(string, "Equal"), value = optional(string, ""), effect = optional(string, "") }))
  default     = []
  nullable    = false
}

variable "runtime_class" {
  description = "The engines' RuntimeClass, such as nvidia, where a GPU node's default runtime gives containers no GPU."
  type        = string
  default     = null
}

variable "image_pull_secrets" {
  description = "The names of Secrets in the namespace with which to pull the image."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "weights_claim" {
  description = "An existing ReadWriteMany claim to mount at /cache in every pod. Without one, each GPU node keeps a cache on its own disk."
  type        = string
  default     = null
}

variable "node_cache_path" {
  description = "The folder on each GPU node for the weights and the compiled kernels. Put it on the fastest disk. With null, each pod has a cache of its own, and passes Pod Security's restricted level."
  type        = string
  default     = "/var/cache/vl-serve"
}

variable "spot_engines" {
  description = "Whether engines may run on nodes that are taken back at short notice. They then get no disruption budget, which would hold up their drain."
  type        = bool
  default     = false
  nullable    = false
}

variable "service_account_annotations" {
  description = "For the Ray pods' service account, such as one that gives it a role with which to read the weights."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "redis" {
  description = "A Redis that keeps the head's state, as HOST:PORT or rediss://HOST:PORT. With it, the workers serve on while the head restarts."
  type        = object({ address = string, password = optional(bool, false) })
  default     = null
}

variable "monitor_labels" {
  description = "If set, the Prometheus Operator gets a ServiceMonitor, a PodMonitor and the alert rules, with these labels. Its CRDs must be installed."
  type        = map(string)
  default     = null
}
