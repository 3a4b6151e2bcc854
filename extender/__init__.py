"""Kubernetes objects in, HTTP verbs out, and the ledger between them."""
