"""Makes a device map from the size of the weights alone, for `spanwise.place`."""

from collections.abc import Sequence
from itertools import accumulate

from torch import nn

from spanwise.config import LoadOptions
from spanwise.findings import raise_errors, refusal
from spanwise.hardware.gpus import Gpu
from spanwise.planning.blocks import complete_map, find_blocks
from spanwise.planning.gpu_selection import available, candidates, check_kernels
from spanwise.planning.partition import partition
from spanwise.planning.plan import DeviceMap
from spanwise.planning.weight_sizes import WeightSizes, tensor_sizes
from spanwise.utils.units import format_size


def split_by_weight(module: nn.Module, machine: Sequence[Gpu], options: LoadOptions) -> DeviceMap:
    blocks = find_blocks(module)
    weights = WeightSizes.of(tensor_sizes(module), blocks)
    non_block, before = weights.non_block, [0, *accumulate(weights.blocks)]

    def need(gpu: int, start: int, stop: int) -> int:
        return before[stop] - before[start] + (non_block if gpu == 0 else 0)

    capacity: list[int] = []
    for gpus in candidates(machine, options):
        raise_errors(check_kernels(machine, gpus, options))
        capacity = [available(gpu, options) for gpu in gpus]
        runs = partition(len(blocks), capacity, need)
        if all(need(gpu, run.start, run.stop) <= capacity[gpu] for gpu, run in enumerate(runs)):
            places = {blocks[block].name: gpu.index for gpu, run in zip(gpus, runs, strict=True) for block in run}
            return complete_map(module, places, gpus[0].index)
    if capacity:
        sizes = ", ".join(map(format_size, capacity))
        message = f"{format_size(weights.total)} of weights, in whole blocks, don't fit in what is available: {sizes}."
        raise refusal("out-of-memory", message, "use more GPUs")
    raise_errors(check_kernels(machine, (), options))
    return {"": "cpu"}
