# The KubeRay operator, for the Ray resources of one namespace.

terraform {
  required_version = ">= 1.11"

  required_providers {
    helm = { source = "hashicorp/helm", version = "~> 3.1" }
  }
}

resource "helm_release" "this" {
  name       = "kuberay-operator"
  namespace  = var.namespace
  repository = "https://ray-project.github.io/kuberay-helm/"
  chart      = "kuberay-operator"
  version    = "1.7.0"
  atomic     = true

  values = [yamlencode({
    watchNamespace = [var.watched_namespace]
    # An operator that outlives the watched namespace needs a ClusterRole, since a Role would be deleted with the namespace.
    singleNamespaceInstall = var.namespace == var.watched_namespace
    nodeSelector           = var.node_selector
    # The clean-up is a Job, which cannot be created in a namespace that is being deleted. Its finalizer would block a destroy.
    env = [{ name = "ENABLE_GCS_FT_REDIS_CLEANUP", value = "false" }]
  })]
}
