"""Builds the tensors of a planned pass."""
