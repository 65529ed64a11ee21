# vl-serve without KubeRay: each pod runs `vl-serve serve` on one GPU. See docs/deploying.md.
# Pods share no router, no cache and no key's limits, and a stream ends with its pod. rayservice.yaml has all of those.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vl-serve
spec:
  replicas: 1
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # with no GPU to spare, swap the two numbers
  selector:
    matchLabels: {vl-serve/deployment: vl-serve}
  template:
    metadata:
      labels: {vl-serve/deployment: vl-serve}
    spec:
      # runtimeClassName: nvidia # where a GPU node's default runtime gives containers no GPU
      imagePullSecrets: [{name: vl-serve-pull}] # need not exist, if the nodes can pull the image
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set VL_SERVE_* variables
      terminationGracePeriodSeconds: 150 # longer than preStop and --shutdown-timeout together
      securityContext:
        {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: vl-serve
          image: images.example.com/vl-serve:0.2.0
          args:
            - serve
            - Qwen/Qwen2.5-VL-7B-Instruct
            - --host=0.0.0.0
            - --device=cuda
            - --max-model-len=32768
            - --shutdown-timeout=120
          ports: [{name: serve, containerPort: 8000}]
          env:
            - {name: VL_SERVE_API_KEY, valueFrom: {secretKeyRef: {name: vl-serve, key: api-key}}}
            - {name: VL_SERVE_API_KEYS, valueFrom: {secretKeyRef: {name: vl-serve, key: api-keys, optional: true}}}
            - {name: VL_SERVE_ADMIN_KEY, valueFrom: {secretKeyRef: {name: vl-serve, key: admin-key, optional: true}}}
            - {name: VL_SERVE_METRICS_KEY, valueFrom: {secretKeyRef: {name: vl-serve, key: metrics-key, optional: true}}}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: vl-serve, key: hub-token, optional: true}}}
          # An hour to fetch the weights. /health also fails while the server restarts its engine, so liveness waits.
          startupProbe: {httpGet: &health {path: /health, port: serve}, timeoutSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: *health, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: *health, timeoutSeconds: 5, failureThreshold: 90}
          lifecycle:
            preStop: {sleep: {seconds: 10}} # until the Service has stopped sending requests
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: "1"} # no CPU limit: throttling would stall decoding
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: cache, mountPath: /cache}, {name: shared-mem, mountPath: /dev/shm}]
      volumes:
        - {name: cache, emptyDir: {}} # with a persistentVolumeClaim, the weights and kernels outlive the pod
        - {name: shared-mem, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: vl-serve
spec:
  selector: {vl-serve/deployment: vl-serve}
  ports: [{name: serve, port: 8000, targetPort: serve}]
