"""Chooses what each layer saves for the backward pass: activations, its input, or nothing on the device."""
