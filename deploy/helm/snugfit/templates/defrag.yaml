{{- if (.Values.defrag).enabled }}
{{- $name := printf "%s-defrag" (include "snugfit.name" .) }}
{{- /* Its own app name keeps it out of the extender's Service and disruption budget. */}}
{{- $app := dict "app.kubernetes.io/name" "snugfit-defrag" }}
{{- $selector := merge (dict) $app (include "snugfit.selector" . | fromYaml) }}
{{- $labels := merge (dict) $app (include "snugfit.labels" . | fromYaml) }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ toJson $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ omit $metadata "namespace" | toJson }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods, namespaces, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [list, watch]}
  # To know whether an evicted pod is made again, and which scheduler then gets it.
  - {apiGroups: [""], resources: [replicationcontrollers], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [list, watch]}
  {{- include "snugfit.gangRules" . | nindent 2 }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    verbs: [list, watch]
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims, devicetaintrules]
    verbs: [list, watch]
  - {apiGroups: [node.katalyst.kubewharf.io], resources: [customnoderesources], verbs: [list, watch]}
  - {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], verbs: [list, watch]}
  - {{ include "snugfit.hamiConfigRule" . }}
  {{- if .Values.config.reclaim }}
  - {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [list]}
  {{- end }}
  {{- if .Values.defrag.apply }}
  # For the lock, and to direct replacements.
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  # To see that the scheduler runs, and which replica leads.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ quote .Values.schedulerName }}]
    verbs: [list]
  # To wake the waiting pod, and to mark a replacement as moved.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{ omit $metadata "namespace" | toJson }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: {{ toJson $subjects }}
{{- if .Values.koordinator.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ merge (dict "namespace" "koordinator-system") $metadata | toJson }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "snugfit.name" . }}-ratios}
subjects: {{ toJson $subjects }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ merge (dict "annotations" (.Values.annotations | default dict)) $metadata | toJson }}
spec:
  # Two at once would each spend the hour's moves.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge (dict) $labels (.Values.podLabels | default dict) | toJson }}
      annotations:
        {{- with omit (include "snugfit.podAnnotations" . | fromJson) "checksum/config" "snugfit.io/movable" }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        checksum/config: {{ include "snugfit.config" . | sha256sum }}
        snugfit.io/movable: "false"
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ include "snugfit.affinity" . }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: defrag
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - defrag
            - --watch
            {{- if .Values.defrag.apply }}
            - --apply
            {{- end }}
            - --after={{ int .Values.defrag.afterSeconds }}
            - --moves-per-hour={{ int .Values.defrag.movesPerHour }}
            - --timeout={{ int .Values.defrag.timeoutSeconds }}
            - --empty-below={{ int .Values.defrag.emptyBelowPercent }}
            - --ops-listen=:8080
            - --config=/etc/snugfit/snugfit.yaml
          env: {{ toJson .Values.env }}
          ports:
            - {name: ops, containerPort: 8080}
          # It answers no probe during a search.
          livenessProbe:
            httpGet: {path: /healthz, port: ops}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: ops}
            timeoutSeconds: 10
          resources: {{ toJson .Values.defrag.resources }}
          securityContext: {{- include "snugfit.confined" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/snugfit, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ include "snugfit.name" . }}}
        - name: scratch
          emptyDir: {sizeLimit: 64Mi}
---
apiVersion: v1
kind: Service
metadata: {{ toJson $metadata }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: ops, port: 8080, targetPort: ops}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (dict) $labels .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  endpoints:
    - {port: ops, interval: 30s}
{{- end }}
{{- end }}
