"""The ways to run a step, the fastest first: ragged, padded, and the model's own `generate()`."""
