"""Kubernetes objects in, HTTP verbs out, and the ledger between them."""

import policies  # noqa: F401 - Importing it makes this package's released names work too.
