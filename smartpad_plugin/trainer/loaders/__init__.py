"""What smartpad does to a trainer's data loaders: collators, packs and order."""
