{{- /*
kube-scheduler binds a pod itself when an ignorable extender fails or refuses to. So the policy
below must be in force from before the extender becomes optional until after it no longer is.
*/}}
{{- $scheduler := .Values.schedulerName }}
{{- $name := printf "%s-whole-devices-%s" (include "snugfit.name" .) $scheduler }}
{{- $installed := lookup "v1" "ConfigMap" .Release.Namespace (include "snugfit.name" .) }}
{{- $wasOptional := contains "ignorable: true" (dig "data" "scheduler.yaml" "" $installed) }}
{{- if and $wasOptional (not .Values.wholeDevicesOnly) }}
{{- fail "turn extenderOptional off and wait for the new pods, and only then turn wholeDevicesOnly off" }}
{{- end }}

{{- if .Values.extenderOptional }}
{{- if not .Values.wholeDevicesOnly }}
{{- fail "extenderOptional needs wholeDevicesOnly, or shares and gangs would be bound unchecked" }}
{{- end }}
{{- if or .Values.hami.enabled .Values.config.reclaim .Values.config.dra_allocate }}
{{- fail "extenderOptional cannot go with hami.enabled, config.reclaim or config.dra_allocate, which need the extender" }}
{{- end }}
{{- /* `helm template` sees no cluster, and so no namespace. */}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $policy := lookup "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicyBinding" "" $name }}
{{- if not $policy }}
{{- fail "set wholeDevicesOnly first, and extenderOptional in a later upgrade" }}
{{- end }}
{{- if not $wasOptional }}
{{- /* API servers take a moment to load a new policy. */}}
{{- $inForce := toDate "2006-01-02T15:04:05Z07:00" $policy.metadata.creationTimestamp | dateModify "5s" | unixEpoch | int64 }}
{{- range (lookup "v1" "Pod" "" "").items }}
{{- if and (eq .spec.schedulerName $scheduler) (not .spec.nodeName) (eq .status.phase "Pending") }}
{{- if le (toDate "2006-01-02T15:04:05Z07:00" .metadata.creationTimestamp | unixEpoch | int64) $inForce }}
{{- fail (printf "pod %s/%s has waited since before wholeDevicesOnly was in force, and may be a share or in a gang: let it be scheduled, or delete it" .metadata.namespace .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.wholeDevicesOnly }}
{{- if not (include "snugfit.hasPolicies" .) }}
{{- fail "wholeDevicesOnly needs Kubernetes 1.30" }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "snugfit.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/*]}
  matchConditions:
    - name: waiting
      expression: "!has(object.spec.nodeName)"
  variables:
    # A pod that the webhook would have sent to snugfit counts too, so an outage lets none through.
    - name: ours
      expression: >-
        object.spec.schedulerName == '{{ $scheduler }}'
        {{- if (.Values.rollout).enabled }}
        || {{- include "snugfit.missedByWebhook" . | nindent 8 }}
        {{- end }}
    {{- include "snugfit.needsVariables" . | nindent 4 }}
  validations:
    - expression: "!variables.ours || size(variables.needs) == 0"
      messageExpression: >-
        'the scheduler {{ $scheduler }} takes only whole devices, and no shares, gangs or NUMA-bound pods, but this pod has '
        + variables.needs[0]
---
{{ include "snugfit.policyBinding" (list . $name) }}
{{- end }}
