"""Token ids in, token ids out: the step, the scheduler, the block manager, and the supervised process."""
