"""`python -m extender`, which is how the harness starts the server from its own environment."""

from extender.cli import main

main(prog_name="snugfit")
