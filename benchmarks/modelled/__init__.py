"""Models of full size on the simulated GPU, stock beside smartpad. Every speed here is modelled, not measured."""
