# A NUMA zone to itself, under Katalyst. Without numa_exclusive it is bound to a shared zone.
apiVersion: v1
kind: Pod
metadata:
  name: numa-exclusive
  annotations:
    katalyst.kubewharf.io/qos_level: dedicated_cores
    katalyst.kubewharf.io/memory_enhancement: '{"numa_binding": "true", "numa_exclusive": "true"}'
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
