"""Joins the several objects that describe a node."""
