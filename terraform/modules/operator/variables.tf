variable "namespace" {
  description = "An existing namespace for the operator's own pod."
  type        = string
}

variable "watched_namespace" {
  description = "The namespace of the RayServices and RayJobs. If it is another, it need not exist yet."
  type        = string
}

variable "node_selector" {
  description = "The labels of the nodes for the operator's pod."
  type        = map(string)
  default     = {}
  nullable    = false
}
