"""The roofline: a kernel takes at least as long as moving its bytes does, and at least as long as its arithmetic."""

from typing import NamedTuple


class Peaks(NamedTuple):
    """A device's highest rates, as its data sheet gives them."""

    bandwidth: float  # of its memory, in GB/s
    float32: float  # TFLOPS, without TF32
    float16: float  # TFLOPS of dense matrix products that accumulate in float32, as PyTorch's do

    def flops(self, dtype: str, capability: tuple[int, int]) -> float:
        """A second, in matrix products of this dtype. Before Ampere, bfloat16 is computed in float32."""
        is_native = dtype == "float16" or (dtype == "bfloat16" and capability >= (8, 0))
        return 1e12 * (self.float16 if is_native else self.float32)

    def seconds(self, bytes_moved: float, flops: float, dtype: str, capability: tuple[int, int]) -> float:
        return max(bytes_moved / (1e9 * self.bandwidth), flops / self.flops(dtype, capability))


# What each kernel in a graph costs beyond its roofline, as the GPU starts it and drains it. `make gpu-check` times it.
KERNEL_SECONDS = 2e-6

# Nothing reports a processor's rates. These are a desktop's, with eight cores of AVX2 and two channels of DDR4.
CPU_PEAKS = Peaks(50, 1.0, 1.0)

# NCCL without peer copies, as a user reports it (sglang#39605): 39 µs for 10 KB, and 1.9 GB/s for 20 MB.
_REDUCTION_BANDWIDTH = 1.9e9
_REDUCTION_LATENCY = 39e-6 - 10_240 / _REDUCTION_BANDWIDTH


def reduction_seconds(size: float, ranks: int) -> float:
    """Of an all-reduce of `size` bytes. The report is taken to be for two ranks, and is scaled as for a ring."""
    return (ranks - 1) * (_REDUCTION_LATENCY + 2 / ranks * size / _REDUCTION_BANDWIDTH)
