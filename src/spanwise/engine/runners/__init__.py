"""Runs a model's own code: on a batch, on a prompt's pictures, or on one sequence with `generate()`."""
