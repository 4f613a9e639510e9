"""Attention that keeps the samples of a flat row apart."""
