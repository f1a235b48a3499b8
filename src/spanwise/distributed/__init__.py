"""Pipeline parallelism: one model in several processes. Rank 0 runs its code, and sends the others their calls."""
