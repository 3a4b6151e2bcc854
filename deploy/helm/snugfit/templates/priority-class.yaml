{{- if and (.Values.priorityClass).create (not .Values.priorityClassName) }}
# Some managed clusters allow system-cluster-critical only in namespaces with a quota for it.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "snugfit.priorityClassName" . }}
  labels: {{- include "snugfit.labels" . | nindent 4 }}
value: {{ include "snugfit.priority" . }}
description: Keeps snugfit's own pods from being preempted by the pods that it schedules.
{{- end }}
