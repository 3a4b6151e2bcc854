"""Runs of a job list, in which the waste comes from departures."""
