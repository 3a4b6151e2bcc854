"""snugfit's own policy. docs/policy.md explains it with an example."""
