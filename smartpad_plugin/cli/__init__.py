"""The `smartpad` command."""
