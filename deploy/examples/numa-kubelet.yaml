# A Guaranteed pod with whole cores. The kubelet's topology manager aligns it, with no annotation.
apiVersion: v1
kind: Pod
metadata:
  name: numa-kubelet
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
