# vl-serve on KubeRay 1.7 or later: see docs/deploying.md. deployments/k8s/render.py writes this from Terraform's
# service module. Run it again for another model or number of GPUs, since the pods follow from the Serve config.
apiVersion: ray.io/v1
kind: RayService
metadata:
  labels: {vl-serve/service: vl-serve}
  name: vl-serve
spec:
  rayClusterConfig:
    authOptions: {mode: token}
    autoscalerOptions:
      idleTimeoutSeconds: 60
      resources:
        limits: {cpu: 500m, memory: 512Mi}
        requests: {cpu: 500m, memory: 512Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      version: v2
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: '0', num-gpus: '0', object-store-memory: '2147483648'}
      serviceType: ClusterIP
      template:
        metadata:
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: 'false', prometheus.io/port: '8080', prometheus.io/scrape: 'true',
            vl-serve/model: Qwen/Qwen2.5-VL-7B-Instruct, vl-serve/secret-revision: '0'}
          labels: {vl-serve/role: head, vl-serve/service: vl-serve}
        spec:
          automountServiceAccountToken: true
          containers:
          - env:
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: RAY_AUTH_SKIP_METRICS, value: '1'}
            - {name: RAY_BACKEND_LOG_LEVEL, value: warning}
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: '630'}
            - {name: RAY_LOG_TO_STDERR, value: '1'}
            - {name: RAY_REDIS_CA_CERT, value: /etc/ssl/certs/ca-certificates.crt}
            - {name: RAY_ROTATION_BACKUP_COUNT, value: '1'}
            - {name: RAY_ROTATION_MAX_BYTES, value: '67108864'}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            - {name: XDG_CACHE_HOME, value: /cache}
            - name: VL_SERVE_API_KEY
              valueFrom:
                secretKeyRef: {key: api-key, name: vl-serve}
            - name: VL_SERVE_API_KEYS
              valueFrom:
                secretKeyRef: {key: api-keys, name: vl-serve, optional: true}
            - name: VL_SERVE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {key: admin-key, name: vl-serve, optional: true}
            - name: VL_SERVE_METRICS_KEY
              valueFrom:
                secretKeyRef: {key: metrics-key, name: vl-serve, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {key: hub-token, name: vl-serve, optional: true}
            image: images.example.com/vl-serve:0.2.0
            livenessProbe:
              failureThreshold: 120
              httpGet: {path: /api/healthz, port: 52365}
              initialDelaySeconds: 30
              periodSeconds: 5
              timeoutSeconds: 5
            name: ray
            ports:
            - {containerPort: 8265, name: dashboard}
            - {containerPort: 6379, name: gcs-server}
            - {containerPort: 8080, name: metrics}
            - {containerPort: 8000, name: serve}
            readinessProbe:
              failureThreshold: 10
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
            resources:
              limits: {memory: 8Gi}
              requests: {cpu: '2', memory: 8Gi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            volumeMounts:
            - {mountPath: /cache, name: cache}
            - {mountPath: /dev/shm, name: shared-mem}
          enableServiceLinks: false
          imagePullSecrets:
          - {name: vl-serve-pull}
          initContainers: []
          nodeSelector: {}
          securityContext:
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            runAsGroup: 1000
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          serviceAccountName: vl-serve
          terminationGracePeriodSeconds: 660
          tolerations: []
          topologySpreadConstraints: []
          volumes:
          - emptyDir: {medium: Memory, sizeLimit: 3Gi}
            name: shared-mem
          - emptyDir: {}
            name: cache
    rayVersion: 2.61.0
    workerGroupSpecs:
    - groupName: ingress
      labels: {vl-serve/role: ingress}
      maxReplicas: 10000
      minReplicas: 0
      rayStartParams: {num-cpus: '1', num-gpus: '0', object-store-memory: '2147483648'}
      replicas: 2
      template:
        metadata:
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: 'false', prometheus.io/port: '8080', prometheus.io/scrape: 'true',
            vl-serve/model: Qwen/Qwen2.5-VL-7B-Instruct, vl-serve/secret-revision: '0'}
          labels: {vl-serve/role: ingress, vl-serve/service: vl-serve}
        spec:
          automountServiceAccountToken: false
          containers:
          - env:
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: RAY_AUTH_SKIP_METRICS, value: '1'}
            - {name: RAY_BACKEND_LOG_LEVEL, value: warning}
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: '630'}
            - {name: RAY_LOG_TO_STDERR, value: '1'}
            - {name: RAY_REDIS_CA_CERT, value: /etc/ssl/certs/ca-certificates.crt}
            - {name: RAY_ROTATION_BACKUP_COUNT, value: '1'}
            - {name: RAY_ROTATION_MAX_BYTES, value: '67108864'}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            - {name: XDG_CACHE_HOME, value: /cache}
            - name: VL_SERVE_API_KEY
              valueFrom:
                secretKeyRef: {key: api-key, name: vl-serve}
            - name: VL_SERVE_API_KEYS
              valueFrom:
                secretKeyRef: {key: api-keys, name: vl-serve, optional: true}
            - name: VL_SERVE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {key: admin-key, name: vl-serve, optional: true}
            - name: VL_SERVE_METRICS_KEY
              valueFrom:
                secretKeyRef: {key: metrics-key, name: vl-serve, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {key: hub-token, name: vl-serve, optional: true}
            image: images.example.com/vl-serve:0.2.0
            livenessProbe:
              failureThreshold: 120
              httpGet: {path: /api/healthz, port: 52365}
              initialDelaySeconds: 30
              periodSeconds: 5
              timeoutSeconds: 5
            name: ray
            ports:
            - {containerPort: 8080, name: metrics}
            - {containerPort: 8000, name: serve}
            readinessProbe:
              failureThreshold: 1
              httpGet: {path: /-/healthz, port: 8000}
              periodSeconds: 5
              timeoutSeconds: 5
            resources:
              limits: {memory: 8Gi}
              requests: {cpu: '2', memory: 8Gi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            startupProbe:
              failureThreshold: 17280
              httpGet: {path: /health, port: 8000}
              periodSeconds: 5
              timeoutSeconds: 5
            volumeMounts:
            - {mountPath: /cache, name: cache}
            - {mountPath: /dev/shm, name: shared-mem}
          enableServiceLinks: false
          imagePullSecrets:
          - {name: vl-serve-pull}
          initContainers: []
          nodeSelector: {}
          securityContext:
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            runAsGroup: 1000
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          serviceAccountName: vl-serve
          terminationGracePeriodSeconds: 660
          tolerations: []
          topologySpreadConstraints:
          - labelSelector:
              matchLabels: {vl-serve/role: ingress, vl-serve/service: vl-serve}
            matchLabelKeys: [ray.io/cluster]
            maxSkew: 1
            topologyKey: kubernetes.io/hostname
            whenUnsatisfiable: ScheduleAnyway
          - labelSelector:
              matchLabels: {vl-serve/role: ingress, vl-serve/service: vl-serve}
            matchLabelKeys: [ray.io/cluster]
            maxSkew: 1
            topologyKey: topology.kubernetes.io/zone
            whenUnsatisfiable: ScheduleAnyway
          volumes:
          - emptyDir: {medium: Memory, sizeLimit: 3Gi}
            name: shared-mem
          - emptyDir: {}
            name: cache
    - groupName: engine
      labels: {vl-serve/role: engine}
      maxReplicas: 10000
      minReplicas: 0
      rayStartParams: {num-cpus: '2', num-gpus: '1', object-store-memory: '2147483648'}
      replicas: 1
      template:
        metadata:
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: 'false', prometheus.io/port: '8080', prometheus.io/scrape: 'true',
            vl-serve/model: Qwen/Qwen2.5-VL-7B-Instruct, vl-serve/secret-revision: '0'}
          labels: {vl-serve/role: engine, vl-serve/service: vl-serve}
        spec:
          automountServiceAccountToken: false
          containers:
          - env:
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: RAY_AUTH_SKIP_METRICS, value: '1'}
            - {name: RAY_BACKEND_LOG_LEVEL, value: warning}
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: '630'}
            - {name: RAY_LOG_TO_STDERR, value: '1'}
            - {name: RAY_REDIS_CA_CERT, value: /etc/ssl/certs/ca-certificates.crt}
            - {name: RAY_ROTATION_BACKUP_COUNT, value: '1'}
            - {name: RAY_ROTATION_MAX_BYTES, value: '67108864'}
            - {name: TRITON_CACHE_DIR, value: /cache/triton}
            - {name: XDG_CACHE_HOME, value: /cache}
            - name: VL_SERVE_API_KEY
              valueFrom:
                secretKeyRef: {key: api-key, name: vl-serve}
            - name: VL_SERVE_API_KEYS
              valueFrom:
                secretKeyRef: {key: api-keys, name: vl-serve, optional: true}
            - name: VL_SERVE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {key: admin-key, name: vl-serve, optional: true}
            - name: VL_SERVE_METRICS_KEY
              valueFrom:
                secretKeyRef: {key: metrics-key, name: vl-serve, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {key: hub-token, name: vl-serve, optional: true}
            image: images.example.com/vl-serve:0.2.0
            livenessProbe:
              failureThreshold: 120
              httpGet: {path: /api/healthz, port: 52365}
              initialDelaySeconds: 30
              periodSeconds: 5
              timeoutSeconds: 5
            name: ray
            ports:
            - {containerPort: 8080, name: metrics}
            - {containerPort: 8000, name: serve}
            readinessProbe:
              failureThreshold: 1
              httpGet: {path: /-/healthz, port: 8000}
              periodSeconds: 5
              timeoutSeconds: 5
            resources:
              limits: {memory: 24Gi, nvidia.com/gpu: '1'}
              requests: {cpu: '3', memory: 24Gi, nvidia.com/gpu: '1'}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
            volumeMounts:
            - {mountPath: /cache, name: cache}
            - {mountPath: /dev/shm, name: shared-mem}
          enableServiceLinks: false
          imagePullSecrets:
          - {name: vl-serve-pull}
          initContainers: []
          nodeSelector: {}
          securityContext:
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            runAsGroup: 1000
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          # runtimeClassName: nvidia # where a GPU node's default runtime gives containers no GPU
          serviceAccountName: vl-serve
          terminationGracePeriodSeconds: 660
          tolerations:
          - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
          topologySpreadConstraints:
          - labelSelector:
              matchLabels: {vl-serve/role: engine, vl-serve/service: vl-serve}
            matchLabelKeys: [ray.io/cluster]
            maxSkew: 1
            topologyKey: topology.kubernetes.io/zone
            whenUnsatisfiable: ScheduleAnyway
          volumes:
          - emptyDir: {medium: Memory, sizeLimit: 4Gi}
            name: shared-mem
          - emptyDir: {}
            name: cache
  serveConfigV2: |
    # Qwen2.5-VL-7B on one to four GPUs, a replica on each: serve run configs/prod.yaml
    proxy_location: EveryNode

    http_options:
      host: 0.0.0.0  # other machines are answered only with VL_SERVE_API_KEY set, or allow_unauthenticated under args
      port: 8000

    # Serve's fastest mode that opens no further port. The controller and the replicas must agree on it.
    controller_options:
      runtime_env:
        env_vars: &serve_mode
          RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
          RAY_SERVE_ENABLE_DIRECT_INGRESS: "0"
          RAY_SERVE_PROXY_USE_GRPC: "1"  # the first variable does not reach this one
          RAY_SERVE_LOG_TO_STDERR: "1"
          RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "2147483647"

    applications:
      - name: vl-serve
        route_prefix: /
        import_path: vl_serve.app:build
        runtime_env:
          env_vars: *serve_mode
        # Any setting in docs/configuration.md. API keys come from VL_SERVE_API_KEY, since Serve logs this file.
        args:
          model: Qwen/Qwen2.5-VL-7B-Instruct
          dtype: bfloat16
          max_model_len: 32768
          limit_mm_per_prompt: {"image": 2, "video": 0}
          target_queue_delay_s: 2
        deployments:
          - name: ingress
            ray_actor_options:
              num_cpus: 1
              label_selector: {vl-serve/role: "!engine"}  # keeps it off the nodes labelled for engines, if there are any
            graceful_shutdown_timeout_s: 600
            autoscaling_config:
              min_replicas: 2
              max_replicas: 4
              target_ongoing_requests: 256
          - name: engine
            ray_actor_options:
              num_cpus: 2
              num_gpus: 1
            graceful_shutdown_timeout_s: 30  # streams still running after this move to another replica
            max_surge_percent: 25  # an update starts a replica before it stops one; with no GPU to spare, set 0
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              policy: {policy_function: "vl_serve.fleet.autoscaler:policy"}
              metrics_interval_s: 1
              look_back_period_s: 4
              upscale_delay_s: 0
              downscale_delay_s: 300
---
apiVersion: v1
kind: ServiceAccount
metadata:
  annotations: {}
  labels: {vl-serve/service: vl-serve}
  name: vl-serve
---
apiVersion: v1
kind: Service
metadata:
  labels: {vl-serve/role: ingress, vl-serve/service: vl-serve}
  name: vl-serve
spec:
  ports:
  - {name: serve, port: 8000}
  selector: {vl-serve/role: ingress, vl-serve/service: vl-serve}
  type: ClusterIP
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  labels: {vl-serve/service: vl-serve}
  name: vl-serve
spec:
  ingress:
  - ports:
    - {port: 8000}
    - {port: 8080}
  - from:
    - podSelector:
        matchLabels: {vl-serve/service: vl-serve}
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: kuberay-operator}
  podSelector:
    matchLabels: {vl-serve/service: vl-serve}
  policyTypes: [Ingress]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  labels: {vl-serve/service: vl-serve}
  name: vl-serve-ingress
spec:
  minAvailable: 1
  selector:
    matchLabels: {vl-serve/role: ingress, vl-serve/service: vl-serve}
  unhealthyPodEvictionPolicy: AlwaysAllow
