# Half of one V100 under cGPU. Memory is in the node's unit.
apiVersion: v1
kind: Pod
metadata:
  name: cgpu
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
          baidu.com/v100_cgpu: 1
          baidu.com/v100_cgpu_core: 50
          baidu.com/v100_cgpu_memory: 8
