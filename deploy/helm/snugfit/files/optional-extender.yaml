# What `extenderOptional` changes in scheduler-config.yaml.
#
# NodeResourcesFit packs devices while the extender is down. It scores at most 100, and one step of
# the extender's score counts 10 times its weight, so at 11 the extender wins whenever it answers.
# The plugins for a pod's own preferences get 11 times their usual weight, to still outrank both.
extender:
  ignorable: true
  weight: 11
profile:
  plugins:
    score:
      disabled:
        - name: NodeResourcesBalancedAllocation
        - name: ImageLocality
      enabled:
        - {name: NodeResourcesFit, weight: 1}
        - {name: TaintToleration, weight: 33}
        - {name: NodeAffinity, weight: 22}
        - {name: InterPodAffinity, weight: 22}
        - {name: PodTopologySpread, weight: 22}
  pluginConfig:
    - name: PodTopologySpread
      args: {defaultingType: List}
    # It ignores no resource, because nothing else might check it. The chart adds those to score.
    - name: NodeResourcesFit
      args:
        scoringStrategy: {type: MostAllocated}
accelerators:
  - nvidia.com/gpu
  - amd.com/gpu
  - habana.ai/gaudi
  - aws.amazon.com/neuron
  - google.com/tpu
  - gpu.intel.com/i915
  - gpu.intel.com/xe
  - huawei.com/Ascend910
