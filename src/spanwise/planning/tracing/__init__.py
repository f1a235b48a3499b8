"""Runs the model's own code on fake tensors, to learn what memory it takes and where it can be split."""
