"""Gives each label its weight, and makes logits only where the loss reads them."""
