{{- if (.Values.rollout).enabled }}
{{- $name := printf "%s-webhook" (include "snugfit.name" .) }}
{{- $files := dict }}
{{- if include "snugfit.hasWebhookSecret" . }}
{{- /* An upgrade keeps the certificate that the running pods already serve. */}}
{{- $files = (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $files }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $authority := genCA "snugfit-webhook-authority" 3650 }}
{{- $issued := genSignedCert $name nil (list $host) 3650 $authority }}
{{- $files = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $issued.Cert) "tls.key" (b64enc $issued.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "snugfit.labels" . | nindent 4 }}
data: {{ toJson $files }}
---
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "snugfit.labels" . | nindent 4 }}
  annotations:
    # Otherwise AKS edits the namespaceSelector, and the next upgrade conflicts with it.
    admissions.enforcer/disabled: "true"
webhooks:
  - name: route.snugfit.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: {{ .Values.rollout.timeoutSeconds | default 2 | int }}
    clientConfig:
      {{- with $files }}
      caBundle: {{ index . "ca.crt" }}
      {{- end }}
      service:
        name: {{ $name }}
        namespace: {{ .Release.Namespace | quote }}
        port: {{ include "snugfit.webhookPort" . }}
        path: /route
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector: {{- include "snugfit.routedNamespaces" . | nindent 6 }}
    objectSelector:
      matchExpressions:
        - {key: snugfit.io/scheduler, operator: NotIn, values: [default-scheduler]}
{{- end }}
