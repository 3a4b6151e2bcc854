"""One module for each `snugfit-bench` command."""
