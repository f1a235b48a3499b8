"""CUDA graphs of unmodified code: one for each run of ops on one GPU, with copies and eager blocks between them."""
