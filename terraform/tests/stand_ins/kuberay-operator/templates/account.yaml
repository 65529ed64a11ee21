{{- $role := ternary "Role" "ClusterRole" (default false .Values.singleNamespaceInstall) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kuberay-operator
  annotations: {watches: {{ .Values.watchNamespace | default (list .Release.Namespace) | first }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata: {name: kuberay-operator}
rules: [{apiGroups: [ray.io], resources: [rayjobs], verbs: [list, update]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata: {name: kuberay-operator}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: kuberay-operator}
subjects: [{kind: ServiceAccount, name: kuberay-operator, namespace: {{ .Release.Namespace }}}]
