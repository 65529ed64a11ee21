locals {
  ray_version  = "2.61.0" # as in constraints.txt
  user         = 1000     # as in the Dockerfile
  metrics_port = 8080
  labels       = { "vl-serve/service" = var.name }

  env = merge(
    {
      HF_HOME                               = "/cache/huggingface"
      TRITON_CACHE_DIR                      = "/cache/triton"
      XDG_CACHE_HOME                        = "/cache" # weights from S3, and the kernels' times
      RAY_AUTH_SKIP_METRICS                 = "1"
      RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S = tostring(local.drain_s)
      RAY_REDIS_CA_CERT                     = "/etc/ssl/certs/ca-certificates.crt"
      # Every process logs to the container's output, which the kubelet rotates. Serve also keeps files of its own.
      RAY_LOG_TO_STDERR         = "1"
      RAY_BACKEND_LOG_LEVEL     = "warning"
      RAY_ROTATION_MAX_BYTES    = tostring(64 * 1024 * 1024)
      RAY_ROTATION_BACKUP_COUNT = "1"
    },
    var.env,
  )

  unprivileged = { allowPrivilegeEscalation = false, capabilities = { drop = ["ALL"] } }
  cache_mount  = { name = "cache", mountPath = "/cache" }
  node_cache   = { for role in keys(local.pods) : role => role == "engine" && var.weights_claim == null && var.node_cache_path != null }

  # No CPU limit: throttling would stall decoding, and Ray is told its CPUs outright.
  limits = {
    for role, pod in local.pods :
    role => merge({ memory = "${pod.memory_gib}Gi" }, pod.gpus > 0 ? { "nvidia.com/gpu" = tostring(pod.gpus) } : {})
  }

  # The agent on each Ray node reports on its raylet, and on the head also on the GCS. Neither path needs a token.
  node_health  = { path = "/api/healthz", port = 52365 }
  proxy_health = { path = "/-/healthz", port = local.port }
  probe_timing = { periodSeconds = 5, timeoutSeconds = 5 }

  containers = {
    for role, pod in local.pods : role => merge(
      {
        name            = "ray"
        image           = var.image
        securityContext = local.unprivileged
        resources       = { limits = local.limits[role], requests = merge(local.limits[role], { cpu = tostring(pod.cpus) }) }
        volumeMounts    = [local.cache_mount, { name = "shared-mem", mountPath = "/dev/shm" }]
        # Ten minutes, for which a worker waits for a restarting head.
        livenessProbe = merge(local.probe_timing, { httpGet = local.node_health, initialDelaySeconds = 30, failureThreshold = 120 })
        # A worker whose proxy is draining leaves the Service at once.
        readinessProbe = merge(
          local.probe_timing,
          role == "head" ? { httpGet = local.node_health, failureThreshold = 10 } : { httpGet = local.proxy_health, failureThreshold = 1 },
        )
        ports = [
          for name, port in merge(
            { serve = local.port, metrics = local.metrics_port },
            role == "head" ? { gcs-server = 6379, dashboard = 8265 } : {},
          ) : { name = name, containerPort = port }
        ]
        env = concat(
          # Kubernetes would expand $(NAME) in a value.
          [for name, value in local.env : { name = name, value = replace(value, "$", "$$") }],
          [
            { name = "VL_SERVE_API_KEY", valueFrom = { secretKeyRef = { name = var.secret.name, key = "api-key" } } },
            { name = "VL_SERVE_API_KEYS", valueFrom = { secretKeyRef = { name = var.secret.name, key = "api-keys", optional = true } } },
            { name = "VL_SERVE_ADMIN_KEY", valueFrom = { secretKeyRef = { name = var.secret.name, key = "admin-key", optional = true } } },
            { name = "VL_SERVE_METRICS_KEY", valueFrom = { secretKeyRef = { name = var.secret.name, key = "metrics-key", optional = true } } },
            { name = "HF_TOKEN", valueFrom = { secretKeyRef = { name = var.secret.name, key = "hub-token", optional = true } } },
          ],
        )
      },
      # In an upgrade, this keeps the new cluster out of the Service until one of its engines is up. The pod waits a day for that.
      role != "ingress" ? {} : {
        startupProbe = merge(local.probe_timing, { httpGet = { path = "/health", port = local.port }, failureThreshold = 17280 })
      },
    )
  }

  gpu_toleration = { key = "nvidia.com/gpu", operator = "Exists", effect = "NoSchedule" }

  # Engines are not spread over hosts, so that a node with several GPUs fills up and others can go.
  spread_over = { head = [], ingress = ["kubernetes.io/hostname", "topology.kubernetes.io/zone"], engine = ["topology.kubernetes.io/zone"] }

  service_account = {
    apiVersion = "v1"
    kind       = "ServiceAccount"
    metadata   = { name = var.name, labels = local.labels, annotations = var.service_account_annotations }
  }

  # For pods that an operator owns, Kubernetes takes only a whole number as minAvailable. One pod may always go: it
  # serves on while Serve starts its replacement, and a budget that held it would fail the update of its node.
  disruption_budgets = [
    for role in var.spot_engines ? ["ingress"] : ["ingress", "engine"] : {
      apiVersion = "policy/v1"
      kind       = "PodDisruptionBudget"
      metadata   = { name = "${var.name}-${role}", labels = local.labels }
      spec = {
        minAvailable               = local.pods[role].min - 1
        selector                   = { matchLabels = merge(local.labels, { "vl-serve/role" = role }) }
        unhealthyPodEvictionPolicy = "AlwaysAllow"
      }
    } if local.pods[role].min > 1
  ]

  templates = {
    for role, pod in local.pods : role => {
      metadata = {
        labels = merge(local.labels, { "vl-serve/role" = role })
        annotations = {
          # KubeRay replaces the cluster when a template changes. Within one cluster, an update would send the tokens of
          # one model's ingress to the other's engines.
          "vl-serve/model"           = join("@", compact([local.args.model, try(tostring(local.args.revision), null)]))
          "vl-serve/secret-revision" = var.secret.revision
          # Only Ray knows whether a worker is idle; a node goes once Ray has removed its pods.
          "cluster-autoscaler.kubernetes.io/safe-to-evict" = "false"
          "prometheus.io/scrape"                           = "true"
          "prometheus.io/port"                             = tostring(local.metrics_port)
        }
      }
      spec = merge(role == "engine" && var.runtime_class != null ? { runtimeClassName = var.runtime_class } : {}, {
        imagePullSecrets              = [for name in var.image_pull_secrets : { name = name }]
        containers                    = [local.containers[role]]
        nodeSelector                  = role == "engine" ? var.gpu_node_selector : var.cpu_node_selector
        tolerations                   = concat(role == "engine" ? [local.gpu_toleration] : [], var.tolerations)
        terminationGracePeriodSeconds = local.drain_s + 30
        automountServiceAccountToken  = role == "head" # for Ray's autoscaler
        serviceAccountName            = local.service_account.metadata.name
        enableServiceLinks            = false # they would set VL_SERVE_* variables
        topologySpreadConstraints = [
          for key in local.spread_over[role] : {
            topologyKey       = key
            maxSkew           = 1
            whenUnsatisfiable = "ScheduleAnyway"
            labelSelector     = { matchLabels = merge(local.labels, { "vl-serve/role" = role }) }
            matchLabelKeys    = ["ray.io/cluster"]
          }
        ]
        securityContext = {
          runAsNonRoot        = true
          runAsUser           = local.user
          runAsGroup          = local.user
          fsGroup             = local.user
          fsGroupChangePolicy = "OnRootMismatch"
          seccompProfile      = { type = "RuntimeDefault" }
        }
        volumes = [
          {
            name     = "shared-mem"
            emptyDir = { medium = "Memory", sizeLimit = "${local.object_store_gib + (role == "engine" ? local.nccl_gib : 0) + 1}Gi" }
          },
          merge(
            { name = "cache" },
            var.weights_claim != null ? { persistentVolumeClaim = { claimName = var.weights_claim } } : {},
            local.node_cache[role] ? { hostPath = { path = var.node_cache_path, type = "DirectoryOrCreate" } } : {},
            var.weights_claim == null && !local.node_cache[role] ? { emptyDir = {} } : {},
          ),
        ]
        # The kubelet makes a host folder as root, and fsGroup does not apply to it.
        initContainers = !local.node_cache[role] ? [] : [{
          name         = "own-cache"
          image        = var.image
          command      = ["chown", "${local.user}:${local.user}", local.cache_mount.mountPath]
          volumeMounts = [local.cache_mount]
          resources    = { requests = { cpu = "100m", memory = "64Mi" }, limits = { memory = "64Mi" } }
          securityContext = merge(
            local.unprivileged,
            { runAsUser = 0, runAsNonRoot = false, capabilities = { drop = ["ALL"], add = ["CHOWN"] } },
          )
        }]
      })
    }
  }

  start_params = {
    for role, pod in local.pods : role => {
      num-cpus            = role == "head" ? "0" : tostring(ceil(local.replicas[role].cpus))
      num-gpus            = tostring(pod.gpus)
      object-store-memory = tostring(local.object_store_gib * 1024 * 1024 * 1024)
    }
  }

  autoscaler_resources = { cpu = "${local.autoscaler.cpus * 1000}m", memory = "${local.autoscaler.memory_gib * 1024}Mi" }

  ray_service = {
    apiVersion = "ray.io/v1"
    kind       = "RayService"
    metadata   = { name = var.name, labels = local.labels }
    spec = {
      serveConfigV2 = local.config_text
      rayClusterConfig = merge(
        {
          rayVersion              = local.ray_version
          authOptions             = { mode = "token" }
          enableInTreeAutoscaling = true
          autoscalerOptions = {
            version            = "v2"
            idleTimeoutSeconds = 60
            securityContext    = local.unprivileged
            resources          = { requests = local.autoscaler_resources, limits = local.autoscaler_resources }
          }
          headGroupSpec = { serviceType = "ClusterIP", rayStartParams = local.start_params.head, template = local.templates.head }
          workerGroupSpecs = [
            for role in ["ingress", "engine"] : {
              groupName = role
              replicas  = local.pods[role].min
              # KubeRay passes no change of these to a running cluster. Left wide, the pods follow Serve's own bounds,
              # which do change in place, and there is room for a surge and for the replacement of a draining replica.
              minReplicas    = 0
              maxReplicas    = 10000
              labels         = { "vl-serve/role" = role } # for the ingress's label_selector
              rayStartParams = local.start_params[role]
              template       = local.templates[role]
            }
          ]
        },
        var.redis == null ? {} : {
          gcsFaultToleranceOptions = merge(
            { redisAddress = var.redis.address },
            var.redis.password ? { redisPassword = { valueFrom = { secretKeyRef = { name = var.secret.name, key = "redis-password" } } } } : {},
          )
        },
      )
    }
  }
}
