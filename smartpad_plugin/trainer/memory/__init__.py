"""Plans a step's memory: how large a pass is, and which of its layers keep their activations."""
