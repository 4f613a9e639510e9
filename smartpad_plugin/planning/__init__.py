"""From constraints to a plan. Pure, and free of torch."""
