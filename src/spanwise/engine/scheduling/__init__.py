"""Which sequences run in a step, and which pages they use. Plain Python, which knows nothing of the model."""
