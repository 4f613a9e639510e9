"""Tries a strategy on the user's own model and loss, and gives up the features that change the training."""
