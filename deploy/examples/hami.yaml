# 4,096 MiB and 30% of the cores of one GPU on a HAMi node.
apiVersion: v1
kind: Pod
metadata:
  name: hami
spec:
  schedulerName: snugfit
  containers:
    - name: main
      image: busybox
      command: [sleep, "3600"]
      resources:
        limits:
          cpu: "4"
          memory: 8Gi
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 4096
          nvidia.com/gpucores: 30
