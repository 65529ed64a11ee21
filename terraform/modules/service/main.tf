# vl-serve on any Kubernetes cluster with NVIDIA GPUs: the KubeRay operator, a RayService and a Service.

terraform {
  required_version = ">= 1.11"

  required_providers {
    helm = { source = "hashicorp/helm", version = "~> 3.1" }
  }
}

module "operator" {
  source = "../operator"
  count  = var.install_operator ? 1 : 0

  namespace         = var.namespace
  watched_namespace = var.namespace
  node_selector     = var.cpu_node_selector
}

moved {
  from = helm_release.operator[0]
  to   = module.operator[0].helm_release.this
}

resource "helm_release" "service" {
  name      = var.name
  namespace = var.namespace
  chart     = "${path.module}/chart"
  atomic    = true
  values    = [yamlencode({ manifests = local.manifests })]

  depends_on = [module.operator]
}
