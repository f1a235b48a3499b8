"""Quantized weights: their formats, their sizes, and which layers they cover."""
