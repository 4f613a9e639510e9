"""`smartpad plan`: predicts from a config, and from its data, what a run will gain."""
