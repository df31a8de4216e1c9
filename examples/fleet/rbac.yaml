# What the user or CI account that runs tritongen needs in its namespace. The pods need nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: tritongen}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # Optional: to say why a Job has no pod, or why a pod does not start.
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
# Optional: to find the architectures when the spec names none.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: tritongen}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
