{{/* Is "true" if the cluster serves ValidatingAdmissionPolicy, and otherwise empty. */}}
{{- define "snugfit.hasPolicies" -}}
{{- if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}true{{ end -}}
{{- end -}}

{{/* Takes the root context and a policy's name, and puts that policy in force. */}}
{{- define "snugfit.policyBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ last . }}
  labels: {{- include "snugfit.labels" (first .) | nindent 4 }}
spec:
  policyName: {{ last . }}
  validationActions: [Deny]
{{- end -}}

{{/* The namespaces whose pods the webhook sends to snugfit. */}}
{{- define "snugfit.routedNamespaces" -}}
matchLabels:
  snugfit.io/scheduler: {{ quote .Values.schedulerName }}
matchExpressions:
  - key: kubernetes.io/metadata.name
    operator: NotIn
    values: {{ list "kube-system" .Release.Namespace | uniq | toJson }}
{{- end -}}

{{/*
CEL for a pod without a node: is it one that the webhook sends to snugfit, and has it been left
unchanged? Policies see a pod after the webhook has had its turn.
*/}}
{{- define "snugfit.missedByWebhook" -}}
object.spec.schedulerName == 'default-scheduler'
&& !(request.namespace in ['kube-system', '{{ .Release.Namespace }}'])
&& has(namespaceObject.metadata.labels)
&& namespaceObject.metadata.labels[?'snugfit.io/scheduler'].orValue('') == '{{ .Values.schedulerName }}'
&& object.metadata.?labels[?'snugfit.io/scheduler'].orValue('') != 'default-scheduler'
&& !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')
{{- end -}}

{{/*
A policy's variables. The last, `needs`, lists the labels, annotations and resources by which this
request makes a pod one that only snugfit can place.
*/}}
{{- define "snugfit.needsVariables" -}}
{{- $needs := .Files.Get "files/needs-snugfit.yaml" | fromYaml -}}
{{- $patterns := $needs.annotations -}}
{{- range $needs.gangs }}{{ $_ := set $patterns . "(?s)." }}{{ end -}}
{{- $resources := $needs.resources -}}
{{- if and .Values.hami.enabled (not .Values.wholeDevicesOnly) -}}
{{- $resources = concat $resources $needs.hamiResources -}}
{{- end -}}
- name: patterns
  expression: {{ toJson $patterns | quote }}
{{- range $name, $pod := dict "marks" "object" "oldMarks" "oldObject" }}
- name: {{ $name }}
  expression: >-
    {{ $pod }} == null ? [] : variables.patterns.filter(key,
      {{ $pod }}.metadata.?labels[?key].orValue('').matches(variables.patterns[key])
      || {{ $pod }}.metadata.?annotations[?key].orValue('').matches(variables.patterns[key]))
{{- end }}
# The API server has copied limits to requests by now.
- name: shares
  expression: >-
    oldObject != null ? [] :
    (object.spec.containers + object.spec.?initContainers.orValue([]))
      .map(c, c.?resources.?requests.orValue({}).filter(name, name.matches('{{ join "|" $resources }}')))
      .filter(names, size(names) > 0).map(names, string(names[0]))
# What an older pod already had is let be, so that it can still be patched and deleted.
- name: needs
  expression: variables.marks.filter(key, !(key in variables.oldMarks)) + variables.shares
{{- end -}}
