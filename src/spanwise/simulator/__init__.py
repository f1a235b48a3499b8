"""Virtual GPUs and their faults, behind `torch.cuda` and NVML."""
