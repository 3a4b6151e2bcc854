# Stops anyone from editing the annotations that say which devices and zones a bound pod holds.
# A running snugfit ignores such edits, but after a restart the annotations are all that it has.
# ASSIGNED and ASSUME_TIME are left out, because node agents write them as they start a pod.
# Needs Kubernetes 1.30. Apply with: kubectl apply -f freeze-assignments.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: snugfit-freeze-assignments
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods]
  matchConditions:
    - name: bound
      expression: has(oldObject.spec.nodeName)
  variables:
    - name: frozen
      expression: |
        [
          "snugfit.io/gpus",
          "snugfit.io/numa-zones",
          "alibabacloud.com/gpu-count",
          "alibabacloud.com/gpu-milli",
          "alibabacloud.com/gpu-card-model",
          "alibabacloud.com/gpu-index",
          "GPU_IDX",
          "GPU_CORE_POD",
          "GPU_MEM_POD",
          "BAIDU_COM_GPU_IDX",
          "BAIDU_COM_GPU_CORE_POD",
          "BAIDU_COM_GPU_MEM_POD",
          "BAIDU_COM_GPU_CORE_DEVICE",
          "BAIDU_COM_GPU_MEM_DEVICE",
          "ALIYUN_COM_GPU_MEM_IDX",
          "hami.io/vgpu-devices-allocated",
          "nvidia.com/use-gputype",
          "nvidia.com/nouse-gputype",
          "nvidia.com/use-gpuuuid",
          "nvidia.com/nouse-gpuuuid",
          "nvidia.com/numa-bind",
          "katalyst.kubewharf.io/qos_level",
          "katalyst.kubewharf.io/memory_enhancement",
          "kubernetes.io/main-container-name"
        ]
    - name: edited
      expression: >-
        variables.frozen.filter(key,
          object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
  validations:
    - expression: size(variables.edited) == 0
      messageExpression: "variables.edited[0] + ' cannot change once the pod is bound'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: snugfit-freeze-assignments
spec:
  policyName: snugfit-freeze-assignments
  validationActions: [Deny]
