"""Clusters and pod streams: read, generated and resampled."""
