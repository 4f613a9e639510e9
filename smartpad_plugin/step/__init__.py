"""Plans a step: which rank gets which samples, and which samples share a pass."""
