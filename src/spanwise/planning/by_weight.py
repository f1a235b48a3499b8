"""A device map for a module of which nothing is known but its weights."""

from collections.abc import Sequence
from itertools import accumulate

from torch import nn

from spanwise.findings import raise_errors, refusal
from spanwise.machine.gpus import Gpu
from spanwise.options import Options
from spanwise.planning.blocks import DeviceMap, complete_map, find_blocks
from spanwise.planning.choice import available, candidates, check_kernels
from spanwise.planning.partition import partition
from spanwise.planning.weights import Weights, tensor_sizes
from spanwise.units import format_size


def split_by_weight(module: nn.Module, machine: Sequence[Gpu], options: Options) -> DeviceMap:
    blocks = find_blocks(module)
    weights = Weights.of(tensor_sizes(module), blocks)
    glue, before = weights.glue, [0, *accumulate(weights.blocks)]

    def need(gpu: int, start: int, stop: int) -> int:
        return before[stop] - before[start] + (glue if gpu == 0 else 0)

    room: list[int] = []
    for gpus in candidates(machine, options):
        raise_errors(check_kernels(machine, gpus, options))
        room = [available(gpu, options) for gpu in gpus]
        runs = partition(len(blocks), room, need)
        if all(need(gpu, run.start, run.stop) <= room[gpu] for gpu, run in enumerate(runs)):
            places = {blocks[block].name: gpu.index for gpu, run in zip(gpus, runs, strict=True) for block in run}
            return complete_map(module, places, gpus[0].index)
    if room:
        sizes = ", ".join(map(format_size, room))
        message = f"{format_size(weights.total)} of weights, in whole blocks, don't fit in what is available: {sizes}."
        raise refusal("out-of-memory", message, "use more GPUs")
    raise_errors(check_kernels(machine, (), options))
    return {"": "cpu"}
