"""Reads and feeds the device that a model trains on, and talks to the other ranks."""
