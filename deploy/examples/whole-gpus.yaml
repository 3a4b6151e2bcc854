# Two whole GPUs from NVIDIA's device plugin. The kubelet picks them.
apiVersion: v1
kind: Pod
metadata:
  name: whole-gpus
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
          nvidia.com/gpu: 2
