"""The extender's HTTP side."""
