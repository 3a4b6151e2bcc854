{{- define "snugfit.deletionCostsRules" }}
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims]
    verbs: [list, watch]
  - {{ include "snugfit.hamiConfigRule" . }}
  {{- if .Values.deletionCosts.apply }}
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  {{- end }}
{{- end }}
{{- if (.Values.deletionCosts).enabled }}
{{- $args := list }}
{{- range .Values.deletionCosts.schedulers | default (list .Values.schedulerName) }}
{{- $args = append $args (print "--scheduler=" .) }}
{{- end }}
{{- include "snugfit.watch" (list . "deletion-costs" .Values.deletionCosts $args (include "snugfit.deletionCostsRules" .)) }}
{{- end }}
