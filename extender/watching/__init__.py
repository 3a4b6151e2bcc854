"""What the commands that follow a cluster and change it share: their loop, lock and metrics."""
