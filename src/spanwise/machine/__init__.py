"""Describe the GPUs."""
