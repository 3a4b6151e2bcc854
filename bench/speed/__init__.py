"""What snugfit costs in time and memory. Every figure is a ratio taken within one run."""
