"""Measures of how much idle GPU the pods to come cannot use (Weng et al., USENIX ATC 2023)."""
