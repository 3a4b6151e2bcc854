"""Replays that drive the product's own engine in process."""
