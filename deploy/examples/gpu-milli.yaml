# 30% of a T4 or a V100. No agent is needed: the pod reads its device from an annotation.
apiVersion: v1
kind: Pod
metadata:
  name: gpu-milli
  annotations:
    alibabacloud.com/gpu-count: "1"
    alibabacloud.com/gpu-milli: "300"
    alibabacloud.com/gpu-card-model: T4|V100
spec:
  schedulerName: snugfit
  containers:
    - name: main
      image: busybox
      command: [sleep, "3600"]
      env:
        - name: NVIDIA_VISIBLE_DEVICES
          valueFrom:
            fieldRef:
              fieldPath: metadata.annotations['snugfit.io/gpus']
      resources:
        limits:
          cpu: "4"
          memory: 8Gi
