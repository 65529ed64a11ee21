# A default of null takes the module's own, and the modules validate what they are given.

variable "region" {
  description = "The AWS region."
  type        = string
}

variable "image" {
  description = "The image built from the project's Dockerfile, with a version tag or a digest."
  type        = string
}

variable "admin_cidrs" {
  description = "The public addresses that may reach the Kubernetes API, those of this machine among them."
  type        = list(string)
}

variable "gpu_node_groups" {
  description = "The kinds of GPU node, most preferred first."
  type = list(object({
    instance_type        = string
    spot                 = optional(bool, false)
    capacity_reservation = optional(object({ id = string, zone = string, capacity_block = optional(bool, false) }))
  }))
}

# With a type other than string, Terraform would read TF_VAR_api_key as HCL.
# tflint-ignore: terraform_typed_variables
variable "api_key" {
  description = "The keys that clients may send: one, a list, or several that commas or spaces separate. Set it as TF_VAR_api_key."
  sensitive   = true
  nullable    = false

  validation {
    condition     = can(regex("^[\\s,]*([A-Za-z0-9._~+/=-]{16,}[\\s,]+)+$", "${join(",", flatten([var.api_key]))},"))
    error_message = "Each key in api_key must be at least 16 letters, digits or ._~+/=-. `openssl rand -hex 32` makes one."
  }
}

variable "api_keys" {
  description = "Further keys, each with a name and limits: the YAML or JSON list that VL_SERVE_API_KEYS takes. Set it as TF_VAR_api_keys."
  type        = string
  sensitive   = true
  default     = ""
  nullable    = false

  validation {
    condition = trimspace(var.api_keys) == "" || try(length(yamldecode(trimprefix(var.api_keys, "\uFEFF"))) > 0 && alltrue([
      for entry in concat(yamldecode(trimprefix(var.api_keys, "\uFEFF"))) :
      can(regex("^[A-Za-z0-9._~+/=-]{16,}$", entry.key)) && length(setsubtract(keys(entry), ["key", "name", "priority", "max_concurrent_requests", "tokens_per_minute", "metrics"])) == 0
    ]), false)
    error_message = "api_keys must be a YAML or JSON list of {key, name, priority, max_concurrent_requests, tokens_per_minute, metrics}, and each key at least 16 letters, digits or ._~+/=-."
  }
}

variable "admin_key" {
  description = "The key for loading and unloading adapters, as VL_SERVE_ADMIN_KEY. Set it as TF_VAR_admin_key."
  type        = string
  sensitive   = true
  default     = ""
  nullable    = false

  validation {
    condition     = can(regex("^([A-Za-z0-9._~+/=-]{16,})?$", trimspace(var.admin_key)))
    error_message = "admin_key must be at least 16 letters, digits or ._~+/=-."
  }
}

variable "metrics_key" {
  description = "The key that opens only /metrics, as VL_SERVE_METRICS_KEY. Default: a hash of the first API key. Set it as TF_VAR_metrics_key."
  type        = string
  sensitive   = true
  default     = ""
  nullable    = false

  validation {
    condition     = can(regex("^([A-Za-z0-9._~+/=-]{16,})?$", trimspace(var.metrics_key)))
    error_message = "metrics_key must be at least 16 letters, digits or ._~+/=-."
  }

  validation {
    condition     = !contains(regexall("[A-Za-z0-9._~+/=-]+", join(",", flatten([var.api_key, var.api_keys, var.admin_key]))), trimspace(var.metrics_key))
    error_message = "metrics_key must differ from every other key."
  }
}

variable "hub_token" {
  description = "A Hugging Face token, for a private model. Set it as TF_VAR_hub_token."
  type        = string
  sensitive   = true
  default     = ""
  nullable    = false
}

variable "serve_config" {
  description = "The Serve config to run."
  type        = string
  default     = "../configs/prod.yaml"
}

variable "name" {
  description = "The name of the cluster, the namespace and the service."
  type        = string
  default     = "vl-serve"
}

variable "public" {
  description = "Whether the load balancer faces the internet. That takes tls and allowed_cidrs."
  type        = bool
  default     = null
}

variable "tls" {
  description = "An ACM certificate, the host name that it covers, and optionally the Route 53 zone for that name."
  type        = object({ certificate_arn = string, hostname = string, zone_id = optional(string) })
  default     = null
}

variable "allow_plain_http" {
  description = "Whether an internal load balancer may do without tls, and so carry API keys in clear text."
  type        = bool
  default     = null
}

variable "allowed_cidrs" {
  description = "The addresses that may reach the load balancer."
  type        = list(string)
  default     = null
}

variable "idle_timeout_s" {
  description = "How long the load balancer lets a request go without a byte."
  type        = number
  default     = null
}

variable "head_fault_tolerance" {
  description = "Whether to keep the Ray head's state in Redis, so that the workers serve on while it restarts."
  type        = bool
  default     = null
}

variable "monitor_labels" {
  description = "The labels by which an installed Prometheus Operator picks its monitors."
  type        = map(string)
  default     = null
}

variable "env" {
  description = "Further environment variables for every Ray pod."
  type        = map(string)
  default     = {}
}

variable "batch_bucket" {
  description = "An S3 bucket of yours that batch jobs may read, and in whose folder records/ they may write."
  type        = string
  default     = null
}

variable "weights_bucket" {
  description = "The name of an S3 bucket to create for the weights."
  type        = string
  default     = null
}

variable "weights_gib" {
  description = "The size of the weights, for a model whose name does not give it."
  type        = number
  default     = null
}

variable "gpu_headroom_gib" {
  description = "What each GPU must hold besides its share of the weights."
  type        = number
  default     = null
}

variable "cpu_instance_type" {
  description = "The instance type for the head and the ingress."
  type        = string
  default     = null
}

variable "kubernetes_version" {
  description = "The minor version of Kubernetes."
  type        = string
  default     = null
}

variable "vpc_cidr" {
  description = "The addresses of the VPC."
  type        = string
  default     = null
}

variable "zones" {
  description = "The availability zones."
  type        = list(string)
  default     = null
}
