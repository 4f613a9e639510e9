"""Everything that touches a live transformers.Trainer."""
