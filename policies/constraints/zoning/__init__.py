"""Whether a pod fits a node's NUMA zones."""
