apiVersion: v1
kind: ConfigMap
metadata: {{- include "snugfit.metadata" . | nindent 2 }}
data:
  scheduler.yaml: | {{- include "snugfit.schedulerConfig" . | nindent 4 }}
  snugfit.yaml: | {{- include "snugfit.config" . | nindent 4 }}
