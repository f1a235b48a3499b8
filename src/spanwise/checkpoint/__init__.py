"""Read and check a model's files, config and tokenizer, without its weights."""
