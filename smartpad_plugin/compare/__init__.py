"""`smartpad compare`: trains a few steps with and without smartpad, and judges them."""
