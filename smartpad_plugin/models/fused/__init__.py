"""Computes LoRA and RMSNorm with less memory traffic, by torch's own operators."""
