"""Virtual GPUs and their faults, standing behind `torch.cuda` and NVML."""
