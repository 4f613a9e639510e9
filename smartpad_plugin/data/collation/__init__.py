"""From samples to aligned tensors."""
