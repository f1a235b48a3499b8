"""Turns a model's own code for a norm, RoPE or an activation into one kernel, by tracing what it computes."""
