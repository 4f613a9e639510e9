"""Reads a live trainer and its models for the rules, and notices when they change."""
