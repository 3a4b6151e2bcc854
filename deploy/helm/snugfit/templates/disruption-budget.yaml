apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "snugfit.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "snugfit.selector" . | nindent 6 }}
