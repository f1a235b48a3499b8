"""Runs the model: its KV cache, forward passes, sampling, graphs, encoder and drafters."""
