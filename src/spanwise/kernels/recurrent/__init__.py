"""Fused kernels for recurrent layers, which advance each state where the KV cache keeps it."""
