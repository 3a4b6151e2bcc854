"""What fits where, and what it costs. No I/O, no clock, no Kubernetes field names."""
