"""Runs a host in a process of its own, for both commands."""
