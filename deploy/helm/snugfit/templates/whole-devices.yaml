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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "snugfit.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  matchConditions:
    - name: waiting
      expression: "!has(object.spec.nodeName)"
  variables:
    # A pod that the webhook would have sent to snugfit counts too, so an outage lets none through.
    - name: ours
      expression: >-
        object.spec.schedulerName == '{{ $scheduler }}'
        {{- if (.Values.rollout).enabled }}
        || object.spec.schedulerName == 'default-scheduler'
        && !(request.namespace in ['kube-system', '{{ .Release.Namespace }}'])
        && has(namespaceObject.metadata.labels)
        && namespaceObject.metadata.labels[?'snugfit.io/scheduler'].orValue('') == '{{ $scheduler }}'
        && object.metadata.?labels[?'snugfit.io/scheduler'].orValue('') != 'default-scheduler'
        {{- end }}
    - name: keys
      expression: |
        [
          "snugfit.io/gang",
          "scheduling.x-k8s.io/pod-group",
          "gang.scheduling.koordinator.sh/name",
          "kueue.x-k8s.io/pod-group-name",
          "snugfit.io/gpus",
          "alibabacloud.com/gpu-count",
          "alibabacloud.com/gpu-milli",
          "katalyst.kubewharf.io/memory_enhancement"
        ]
    # What an older pod already had is let be, so that it can still be patched and deleted.
    - name: marks
      expression: >-
        variables.keys.filter(key,
          object.metadata.?labels[?key].hasValue()
            && (oldObject == null || !oldObject.metadata.?labels[?key].hasValue())
          || object.metadata.?annotations[?key].hasValue()
            && (oldObject == null || !oldObject.metadata.?annotations[?key].hasValue()))
    # The API server has copied limits to requests by now.
    - name: shares
      expression: >-
        oldObject != null ? [] :
        (object.spec.containers + object.spec.?initContainers.orValue([]))
          .map(c, c.?resources.?requests.orValue({}).filter(name, name.matches(
            'cgpu(_core|_memory)?$|^aliyun[.]com/gpu-|^alibabacloud[.]com/gpu-|^nvidia[.]com/(gpumem|gpucores|priority)|^resource[.]katalyst[.]')))
          .filter(names, size(names) > 0).map(names, names[0])
  validations:
    {{- range list "marks" "shares" }}
    - expression: "!variables.ours || size(variables.{{ . }}) == 0"
      messageExpression: >-
        'the scheduler {{ $scheduler }} takes only whole devices, and no shares, gangs or NUMA-bound pods, but this pod has '
        + string(variables.{{ . }}[0])
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "snugfit.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
