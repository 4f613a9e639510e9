"""Packing a whole data set into rows of one capacity."""
