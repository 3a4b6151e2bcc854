"""Defragmentation on a real cluster: who may move, the plan in words, and carrying it out."""
