# 4 GiB of one GPU, if the node's gpushare agent counts in GiB.
apiVersion: v1
kind: Pod
metadata:
  name: gpushare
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
          aliyun.com/gpu-mem: 4
