"""The engine of embedding models and rerankers: one forward pass for each input, and no KV cache."""
