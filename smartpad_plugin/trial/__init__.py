"""Tries a config before the real run: on its data, or for a few steps."""
