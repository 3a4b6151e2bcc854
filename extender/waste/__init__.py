"""`snugfit waste`: where the GPU-hours went, by dcgm-exporter's series in a Prometheus."""
