"""`snugfit deletion-costs`: sets the order in which ReplicaSets lose their pods."""
