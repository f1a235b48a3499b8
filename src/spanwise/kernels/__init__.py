"""Compute kernels that run on every card and on the CPU."""
