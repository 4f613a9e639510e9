"""The model families that are built in. They need no torch, so that `smartpad plan` can ask them too."""
