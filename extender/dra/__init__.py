"""Dynamic Resource Allocation: its objects, what they say of GPUs, and how claims are satisfied."""
