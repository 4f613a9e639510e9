"""Reads a step's samples out of the host's micro-batches."""
