# Selects the nodes that no vendor, cloud or GPU agent has labelled as having accelerators.
matchExpressions:
  - {key: nvidia.com/gpu.present, operator: NotIn, values: ["true"]}
  - {key: nvidia.com/gpu.product, operator: DoesNotExist}
  - {key: amd.com/gpu.product-name, operator: DoesNotExist}
  - {key: cloud.google.com/gke-accelerator, operator: DoesNotExist}
  - {key: cloud.google.com/gke-tpu-accelerator, operator: DoesNotExist}
  - {key: k8s.amazonaws.com/accelerator, operator: DoesNotExist}
  - {key: karpenter.k8s.aws/instance-gpu-count, operator: DoesNotExist}
  - {key: karpenter.k8s.aws/instance-accelerator-name, operator: DoesNotExist}
  - {key: eks.amazonaws.com/instance-gpu-count, operator: DoesNotExist}
  - {key: kubernetes.azure.com/accelerator, operator: DoesNotExist}
  - {key: aliyun.accelerator/nvidia_name, operator: DoesNotExist}
  - {key: alibabacloud.com/gpu-card-model, operator: DoesNotExist}
  - {key: gpushare, operator: NotIn, values: ["true"]}
  - {key: gpu, operator: NotIn, values: ["on"]}  # HAMi's
