"""What snugfit would gain on a user's own cluster, from a recording or a dump of it."""
