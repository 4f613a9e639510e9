"""Reads and feeds the device that a model trains on, whatever its kind."""
