variable "name" {
  description = "The name of the cluster, and the prefix of its resources."
  type        = string

  validation {
    condition     = can(regex("^[a-z](-?[a-z0-9])*$", var.name)) && length(var.name) <= 24
    error_message = "name must be at most 24 lower-case letters, digits and single inner hyphens, and begin with a letter."
  }
}

variable "kubernetes_version" {
  description = "The minor version of Kubernetes."
  type        = string
  default     = "1.35"
  nullable    = false

  validation {
    condition     = can(regex("^1\\.\\d\\d$", var.kubernetes_version))
    error_message = "kubernetes_version must be a minor version in quotes, such as \"1.35\"."
  }
}

variable "vpc_cidr" {
  description = "The addresses of the VPC."
  type        = string
  default     = "10.0.0.0/16"
  nullable    = false

  validation {
    condition     = can(cidrnetmask(var.vpc_cidr)) && can(regex("/(1[6-9]|20)$", var.vpc_cidr))
    error_message = "vpc_cidr must be an IPv4 range from /16 to /20."
  }
}

variable "zones" {
  description = "Two to six availability zones. Default: the region's first three."
  type        = list(string)
  default     = null

  validation {
    condition     = var.zones == null ? true : length(distinct(var.zones)) == length(var.zones) && length(var.zones) >= 2 && length(var.zones) <= 6
    error_message = "zones must name two to six different availability zones."
  }
}

variable "admin_cidrs" {
  description = "The public addresses that may reach the Kubernetes API, those of the machine that runs Terraform among them."
  type        = list(string)

  validation {
    condition     = length(var.admin_cidrs) > 0 && alltrue([for cidr in var.admin_cidrs : can(cidrnetmask(cidr)) && !endswith(cidr, "/0")])
    error_message = "admin_cidrs must list IPv4 ranges, such as 203.0.113.7/32, and not the whole internet."
  }
}

variable "pods" {
  description = "The pods that the nodes must hold: the service module's output of that name."
  type        = map(object({ cpus = number, memory_gib = number, gpus = number, max = number }))
}

variable "model" {
  description = "The model that the GPUs must hold: the service module's output of that name."
  type        = object({ id = string, gpu_memory_utilization = number, adapter_buckets = optional(list(string), []) })
}

variable "weights_gib" {
  description = "The size of the weights. Default: that of the published model whose size, such as 7B, is in the model's name."
  type        = number
  default     = null

  validation {
    condition     = var.weights_gib == null ? local.published_gib != null : var.weights_gib > 0
    error_message = "Set weights_gib to the size of the safetensors files of ${var.model.id}. It can be left out only if the name holds one of ${join(", ", keys(local.published_sizes))}."
  }
}

variable "batch_bucket" {
  description = "An S3 bucket that batch jobs may read, and in whose folder records/ they may write."
  type        = string
  default     = null

  validation {
    condition     = var.batch_bucket == null || can(regex("^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$", var.batch_bucket))
    error_message = "batch_bucket must be a bucket's bare name, without s3:// or a folder."
  }
}

variable "weights_bucket" {
  description = "The name of an S3 bucket to create for the weights."
  type        = string
  default     = null

  validation {
    condition     = var.weights_bucket == null || can(regex("^[a-z0-9][a-z0-9-]{1,61}[a-z0-9]$", var.weights_bucket))
    error_message = "weights_bucket must be a bucket's bare name: 3 to 63 lower-case letters, digits and inner hyphens."
  }
}

variable "service_account" {
  description = "That of the Ray pods. It may read the bucket that holds the model."
  type        = object({ namespace = string, name = string })
  default     = { namespace = "vl-serve", name = "vl-serve" }
}

variable "monitor_labels" {
  description = "If set, the Prometheus Operator gets a ServiceMonitor for the GPUs' metrics, with these labels."
  type        = map(string)
  default     = null
}

variable "gpu_headroom_gib" {
  description = "What each GPU must hold besides its share of the weights. The default covers activations and one request of 32,768 tokens."
  type        = number
  default     = null

  validation {
    condition     = coalesce(var.gpu_headroom_gib, 1) > 0
    error_message = "gpu_headroom_gib must be above 0."
  }
}

variable "cpu_instance_type" {
  description = "The instance type for the head, the ingress and the cluster's own pods."
  type        = string
  default     = "m7i.2xlarge"
  nullable    = false

  validation {
    condition     = contains(local.cpu_types_that_fit, var.cpu_instance_type)
    error_message = "The head and the ingress need ${local.cpu_pod.cpus} CPUs and ${local.cpu_pod.memory_gib} GiB on a node. Of the types in instance_types.yaml, cpu_instance_type can be: ${join(", ", local.cpu_types_that_fit)}."
  }
}

variable "gpu_node_groups" {
  description = "The kinds of GPU node, most preferred first. A later one is used when AWS has none of the earlier."
  type = list(object({
    instance_type        = string
    spot                 = optional(bool, false)
    capacity_reservation = optional(object({ id = string, zone = string, capacity_block = optional(bool, false) }))
  }))

  validation {
    condition     = length(var.gpu_node_groups) > 0 && length(distinct(var.gpu_node_groups)) == length(var.gpu_node_groups)
    error_message = "gpu_node_groups must list at least one group, and none twice."
  }

  validation {
    condition = alltrue([
      for group in var.gpu_node_groups : !group.spot && can(regex("^cr-[0-9a-f]{8,17}$", group.capacity_reservation.id))
      if group.capacity_reservation != null
    ])
    error_message = "A capacity_reservation needs an id such as cr-0123456789abcdef0, and its group cannot be spot."
  }

  validation {
    condition = alltrue([for group in var.gpu_node_groups : contains(local.gpu_types_that_fit, group.instance_type)])
    error_message = join(" ", concat(
      [
        for type in distinct(var.gpu_node_groups[*].instance_type) :
        "${type} cannot run ${var.model.id}: ${lookup(local.gpu_misfits, type, "instance_types.yaml lists no such GPU type")}."
        if !contains(local.gpu_types_that_fit, type)
      ],
      ["Types that can: ${coalesce(join(", ", local.gpu_types_that_fit), "none; raise tensor_parallel_size, or lower num_cpus")}."],
    ))
  }
}

variable "public" {
  description = "Whether the load balancer faces the internet."
  type        = bool
  default     = false
  nullable    = false

  validation {
    condition     = !var.public || var.tls != null
    error_message = "A public load balancer needs tls, or the API key would cross the internet in clear text."
  }

  validation {
    condition     = !var.public || length(var.allowed_cidrs) > 0
    error_message = "A public load balancer needs allowed_cidrs, the addresses of its clients."
  }
}

variable "allowed_cidrs" {
  description = "The addresses that may reach the load balancer. An internal one also admits the VPC."
  type        = list(string)
  default     = []
  nullable    = false

  validation {
    condition     = alltrue([for cidr in var.allowed_cidrs : can(cidrnetmask(cidr)) && !endswith(cidr, "/0")])
    error_message = "allowed_cidrs must list IPv4 ranges, such as 203.0.113.0/24, and not the whole internet."
  }
}

variable "tls" {
  description = "An ACM certificate and the host name that it covers. With a Route 53 zone_id, that name is pointed at the load balancer."
  type        = object({ certificate_arn = string, hostname = string, zone_id = optional(string) })
  default     = null

  validation {
    condition     = var.tls == null ? true : can(regex("^[A-Za-z0-9-]+(\\.[A-Za-z0-9-]+)+$", var.tls.hostname))
    error_message = "tls.hostname must be a bare host name, such as vl.example.com."
  }
}

variable "allow_plain_http" {
  description = "Whether an internal load balancer may do without tls."
  type        = bool
  default     = false
  nullable    = false
}

variable "idle_timeout_s" {
  description = "How long the load balancer lets a request go without a byte: through a cold start, a queue, or a whole answer that is not streamed."
  type        = number
  default     = 3600
  nullable    = false

  validation {
    condition     = var.idle_timeout_s >= 60 && var.idle_timeout_s <= 4000
    error_message = "idle_timeout_s must be from 60 to 4000."
  }
}

variable "drain_s" {
  description = "How long an ingress pod that is leaving keeps its open streams."
  type        = number
}

variable "port" {
  description = "The port of the ingress pods."
  type        = number
}

variable "head_fault_tolerance" {
  description = "Whether to create a Redis for the Ray head's state."
  type        = bool
  default     = false
  nullable    = false
}
