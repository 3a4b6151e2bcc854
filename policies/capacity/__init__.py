"""The cluster: its nodes, their tenants, and what each has free."""
