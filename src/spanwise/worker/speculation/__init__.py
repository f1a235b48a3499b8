"""Speculative decoding: what proposes draft tokens, and when a step gets them."""
