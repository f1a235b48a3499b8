"""The KV cache's tensors, and the views through which a model's own code reads and writes them in a step."""
