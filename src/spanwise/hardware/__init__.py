"""The GPUs, real or named: what each can run, and how tensors get between them."""
