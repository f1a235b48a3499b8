"""Continuous batching: the new tokens of many sequences are packed into one row, and share one KV cache."""
