{{/*
The namespace and name of HAMi's device ConfigMap. HAMi's chart names it after the Service of its
webhook, and no tenant can make a webhook. `helm template` sees no cluster, and takes the default.
*/}}
{{- define "snugfit.hamiConfigMap" -}}
{{- $found := "kube-system/hami-scheduler-device" -}}
{{- if .Values.hami.enabled -}}
{{- range (lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "").items -}}
{{- range .webhooks -}}
{{- if and (eq .name "vgpu.hami.io") .clientConfig.service -}}
{{- $found = printf "%s/%s-device" .clientConfig.service.namespace .clientConfig.service.name -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- .Values.config.hami_config_map | default $found -}}
{{- end -}}

{{- define "snugfit.hamiConfigRule" -}}
{apiGroups: [""], resources: [configmaps], resourceNames: [{{ include "snugfit.hamiConfigMap" . | base | quote }}], verbs: [list, watch]}
{{- end -}}

{{/* The names in that ConfigMap of the resources that no node advertises, as a JSON list. */}}
{{- define "snugfit.hamiUnadvertised" -}}
{{- $where := include "snugfit.hamiConfigMap" . | splitList "/" -}}
{{- $config := lookup "v1" "ConfigMap" (first $where) (last $where) | dig "data" "device-config.yaml" "" | fromYaml -}}
{{- $nvidia := $config.nvidia | default dict -}}
{{- list $nvidia.resourceMemoryName $nvidia.resourceMemoryPercentageName $nvidia.resourceCoreName $nvidia.resourcePriorityName | compact | toJson -}}
{{- end -}}
