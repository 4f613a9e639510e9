"""The built-in rules. Each module is a plugin that contributes constraints."""
