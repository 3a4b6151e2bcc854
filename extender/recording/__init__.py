"""Recordings of a cluster, from which `snugfit-bench gain` works out what another policy would do."""
