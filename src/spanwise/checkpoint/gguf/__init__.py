"""GGUF files, which hold a model's config, tokenizer and weights. Reading a header imports no torch."""
