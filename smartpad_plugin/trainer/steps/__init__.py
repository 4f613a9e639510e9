"""What smartpad does to the steps of training and evaluation."""
