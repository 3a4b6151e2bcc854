apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  leaderElect: true
  resourceName: snugfit
clientConnection:
  qps: 200
  burst: 400
percentageOfNodesToScore: 100
profiles:
- schedulerName: snugfit
  plugins:
    score:
      disabled:
      - name: NodeResourcesFit
      - name: NodeResourcesBalancedAllocation
      - name: ImageLocality
  pluginConfig:
  - name: PodTopologySpread
    args:
      defaultingType: List
  - name: NodeResourcesFit
    args:
      ignoredResources:
      - resource.katalyst.kubewharf.io/reclaimed_millicpu
      - resource.katalyst.kubewharf.io/reclaimed_memory
      - nvidia.com/gpumem
      - nvidia.com/gpumem-percentage
      - nvidia.com/gpucores
      - nvidia.com/priority
extenders:
- urlPrefix: http://127.0.0.1:8888
  filterVerb: filter
  prioritizeVerb: prioritize
  preemptVerb: preempt
  bindVerb: bind
  weight: 1
  nodeCacheCapable: true
  httpTimeout: 30s
  ignorable: false
