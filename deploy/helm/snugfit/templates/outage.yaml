{{- /*
The webhook lets every pod through when snugfit does not answer. This policy then refuses those that
the default scheduler would place wrongly. wholeDevicesOnly refuses them at all times.
*/}}
{{- if and (.Values.rollout).enabled (not .Values.wholeDevicesOnly) (include "snugfit.hasPolicies" .) }}
{{- $name := printf "%s-outage" (include "snugfit.name" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "snugfit.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector: {{- include "snugfit.routedNamespaces" . | nindent 6 }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: waiting
      expression: "!has(object.spec.nodeName)"
  variables:
    - name: missed
      expression: >- {{- include "snugfit.missedByWebhook" . | nindent 8 }}
    {{- include "snugfit.needsVariables" . | nindent 4 }}
  validations:
    - expression: "!variables.missed || size(variables.needs) == 0"
      # A full quota has this reason too. The default, Invalid, would blame the pod.
      reason: Forbidden
      messageExpression: >-
        'the scheduler {{ .Values.schedulerName }} is down or cannot be reached, and the default scheduler cannot place a pod with '
        + variables.needs[0] + '. Try again later, or set spec.schedulerName: {{ .Values.schedulerName }} so that the pod waits'
---
{{ include "snugfit.policyBinding" (list . $name) }}
{{- end }}
