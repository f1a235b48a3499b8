"""How a model is cut into shards for tensor parallelism. Nothing here knows of processes or devices."""
