# From an AWS account to an endpoint; see docs/deploying.md. The service module reads the Serve config and says what pods
# it needs, and the cluster module makes nodes that hold them.

module "cluster" {
  source = "./modules/cluster"

  name    = var.name
  pods    = module.service.pods
  model   = module.service.model
  port    = module.service.port
  drain_s = module.service.drain_s

  service_account = { namespace = var.name, name = module.service.service_account }

  admin_cidrs          = var.admin_cidrs
  allow_plain_http     = var.allow_plain_http
  allowed_cidrs        = var.allowed_cidrs
  batch_bucket         = var.batch_bucket
  cpu_instance_type    = var.cpu_instance_type
  gpu_headroom_gib     = var.gpu_headroom_gib
  gpu_node_groups      = var.gpu_node_groups
  head_fault_tolerance = var.head_fault_tolerance
  idle_timeout_s       = var.idle_timeout_s
  kubernetes_version   = var.kubernetes_version
  monitor_labels       = var.monitor_labels
  public               = var.public
  tls                  = var.tls
  vpc_cidr             = var.vpc_cidr
  weights_bucket       = var.weights_bucket
  weights_gib          = var.weights_gib
  zones                = var.zones
}

# Only the operator removes a RayJob's finalizer, and a namespace cannot be deleted until that is gone. So the operator
# runs outside the namespace, and is destroyed after it. The service module's own operator is not moved here: a state
# that has it depend on the namespace could then not be destroyed, for the cycle.
module "operator" {
  source = "./modules/operator"

  namespace         = "kube-system"
  watched_namespace = var.name
  node_selector     = module.cluster.node_selectors.cpu

  depends_on = [module.cluster]
}

# The whole service hangs on this, so it is made after the nodes, the add-ons and the operator, and destroyed before them.
resource "kubernetes_namespace_v1" "this" {
  metadata {
    name = var.name
  }

  timeouts {
    delete = "${module.service.drain_s + 600}s"
  }

  depends_on = [module.cluster, module.operator]
}

locals {
  # A value read from a file ends in a newline.
  plain_keys = regexall("[^\\s,]+", join(",", flatten([var.api_key])))
  # A random default would be kept in the state.
  metrics_key = coalesce(trimspace(var.metrics_key), sha256("metrics:${local.plain_keys[0]}"))
  secrets = merge(
    { api-key = join(",", local.plain_keys), metrics-key = local.metrics_key, hub-token = trimspace(var.hub_token) },
    trimspace(var.api_keys) == "" ? {} : { api-keys = trimprefix(var.api_keys, "\uFEFF") },
    trimspace(var.admin_key) == "" ? {} : { admin-key = trimspace(var.admin_key) },
  )
  # 28 bits of a hash: enough to notice a change.
  secrets_revision = nonsensitive(parseint(substr(sha256(jsonencode(local.secrets)), 0, 7), 16) + 1)
}

# Write-only data stays out of the state.
resource "kubernetes_secret_v1" "this" {
  data_wo          = local.secrets
  data_wo_revision = local.secrets_revision

  metadata {
    name      = var.name
    namespace = kubernetes_namespace_v1.this.metadata[0].name
  }
}

module "service" {
  source = "./modules/service"

  name           = var.name
  namespace      = kubernetes_namespace_v1.this.metadata[0].name
  secret         = { name = kubernetes_secret_v1.this.metadata[0].name, revision = local.secrets_revision }
  serve_config   = var.serve_config
  image          = var.image
  monitor_labels = var.monitor_labels

  install_operator  = false
  cpu_node_selector = module.cluster.node_selectors.cpu
  gpu_node_selector = module.cluster.node_selectors.gpu
  node_cache_path   = module.cluster.node_cache_path
  spot_engines      = anytrue(var.gpu_node_groups[*].spot)
  redis             = module.cluster.redis

  extra_manifests = [yamlencode({
    apiVersion = "elbv2.k8s.aws/v1beta1"
    kind       = "TargetGroupBinding"
    metadata   = { name = var.name }
    spec = {
      serviceRef     = { name = var.name, port = "serve" }
      targetGroupARN = module.cluster.load_balancer.target_group_arn
      targetType     = "ip"
    }
  })]

  env = merge(
    {
      # If the proxy closed an idle connection first, a request sent on it just then would get a 502.
      RAY_SERVE_HTTP_KEEP_ALIVE_TIMEOUT_S = module.cluster.load_balancer.idle_timeout_s + 10
      # The region's own S3 endpoint is reached without the NAT gateway.
      AWS_DEFAULT_REGION = var.region
    },
    var.env,
  )
}
