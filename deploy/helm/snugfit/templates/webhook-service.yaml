{{- if (.Values.rollout).enabled }}
# It reaches only pods whose extender and kube-scheduler are both ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "snugfit.name" . }}-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "snugfit.labels" . | nindent 4 }}
spec:
  selector: {{- include "snugfit.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: {{ include "snugfit.webhookPort" . }}, targetPort: webhook}
{{- end }}
