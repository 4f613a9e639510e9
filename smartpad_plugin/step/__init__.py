"""Lays out the samples of one optimizer step with as little padding as possible."""
