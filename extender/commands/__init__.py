"""One module for each `snugfit` command."""
