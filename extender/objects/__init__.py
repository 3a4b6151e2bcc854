"""Parsers from Kubernetes JSON to frozen values. No raw dict gets past this package."""
