# A batch job on the cluster that Terraform made with 7b.tfvars: see docs/batch.md. It starts a Ray cluster of its own,
# whose GPU nodes go again when it ends. Set the image, the bucket and the region, and run it, as often as you like, with
#   kubectl replace --force --cascade=foreground -f examples/rayjob.yaml
# That first ends the last run, so two never write the same records. The new one goes on from those that are written.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vl-serve-batch # Terraform's batch_bucket gives this name its role
  namespace: vl-serve
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: read-pages
  namespace: vl-serve
spec:
  podSelector:
    matchLabels: {vl-serve/job: read-pages}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {vl-serve/job: read-pages}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: read-pages
  namespace: vl-serve
spec:
  entrypoint: >-
    vl-serve batch Qwen/Qwen2.5-VL-7B-Instruct --ray-address auto --device cuda --data-parallel-size 4
    --max-model-len 16384 --files s3://my-documents/scans --prompt "Transcribe this page as Markdown."
    -o s3://my-documents/records/scans.parquet --retry-failed
  backoffLimit: 3 # each retry has a new Ray cluster, and goes on from the records that are written
  preRunningDeadlineSeconds: 1800 # KubeRay waits for all the workers, and those that are up are paid for meanwhile
  activeDeadlineSeconds: 86400 # a run that takes longer is stopped, and not retried
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  submitterPodTemplate:
    metadata: &metadata
      labels: {vl-serve/job: read-pages}
      annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
    spec:
      restartPolicy: Never
      nodeSelector: {vl-serve/node: cpu}
      automountServiceAccountToken: false
      securityContext: &user
        {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: submitter # KubeRay fills in its command
          image: &image 111122223333.dkr.ecr.us-west-2.amazonaws.com/vl-serve:0.2.0
          securityContext: &unprivileged {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      # The head lists the files and writes the records. With no CPU to offer, it renders nothing.
      rayStartParams: {num-cpus: "0", object-store-memory: "2147483648"}
      template:
        metadata: *metadata
        spec:
          nodeSelector: {vl-serve/node: cpu}
          serviceAccountName: vl-serve-batch
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *user
          containers:
            - name: ray
              image: *image
              securityContext: *unprivileged
              env: &env
                - {name: AWS_DEFAULT_REGION, value: us-west-2}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: vl-serve, key: hub-token, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
    workerGroupSpecs:
      # One engine on each g6e.2xlarge. Four CPUs render, and the rest are the engine's.
      - groupName: engine
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {num-cpus: "4", num-gpus: "1", object-store-memory: "12884901888"}
        template:
          metadata: *metadata
          spec:
            nodeSelector: {vl-serve/node: gpu}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            serviceAccountName: vl-serve-batch
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: *user
            containers:
              - name: ray
                image: *image
                securityContext: *unprivileged
                env: *env
                resources:
                  requests: {cpu: "7", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {memory: 48Gi, nvidia.com/gpu: "1"}
