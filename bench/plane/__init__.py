"""A real Kubernetes control plane on loopback, and the runs that use it."""
