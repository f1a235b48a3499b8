"""flash_attn and xformers on PyTorch's SDPA, for wherever the real ones are missing or can't run."""
