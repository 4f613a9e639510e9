"""The built-in answers to `smartpad_model_support`, one file for each family."""
