"""Copies of a model on separate GPUs, behind the interface of one engine."""
