"""The plan: where each part of a model goes, decided from descriptions alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from spanwise.findings import Finding
from spanwise.machine.gpus import Gpu
from spanwise.options import Options
from spanwise.planning.blocks import DeviceMap, complete_map, find_blocks, named_tensors
from spanwise.planning.choice import available, candidates
from spanwise.planning.partition import partition
from spanwise.units import format_size


@dataclass(frozen=True)
class Plan:
    dtype: str
    device_map: DeviceMap
    findings: tuple[Finding, ...]


def plan_by_weight(model: nn.Module, dtype: str, machine: Sequence[Gpu], options: Options) -> Plan:
    blocks = find_blocks(model)
    sizes = [_size(block.module) for block in blocks]
    glue = max(_size(model) - sum(sizes), 0)

    def need(gpu: int, start: int, stop: int) -> int:
        return sum(sizes[start:stop]) + (glue if gpu == 0 else 0)

    plan = Plan(dtype, {"": "cpu"}, (Finding("gpu-missing", "no GPU found: running on the CPU.", severity="note"),))
    for gpus in candidates(machine, options):
        room = [available(gpu, options) for gpu in gpus]
        runs = partition(len(blocks), room, need)
        places = {blocks[block].name: gpu.index for gpu, run in zip(gpus, runs, strict=True) for block in run}
        device_map = complete_map(model, places, gpus[0].index)
        if all(need(gpu, run.start, run.stop) <= room[gpu] for gpu, run in enumerate(runs)):
            return Plan(dtype, device_map, ())
        message = f"the weights take {format_size(_size(model))}, and don't fit in {format_size(sum(room))}."
        plan = Plan(dtype, device_map, (Finding("out-of-memory", message, "use more GPUs"),))
    return plan


def _size(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in {tensor for _, tensor in named_tensors(module)})
