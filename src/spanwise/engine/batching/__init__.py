"""Continuous batching: many sequences laid end to end in one forward call, over one pool of keys and values."""
