"""Runs a pass through a model."""
