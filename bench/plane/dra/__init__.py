"""Dynamic Resource Allocation on the control plane: slices, claims, and an audit of allocations."""
