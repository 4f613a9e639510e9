"""Decides which layouts leave the training as it is: by rule, and by a probe on the model."""
