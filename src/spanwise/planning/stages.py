"""Planning for a pipeline: the GPUs of all its ranks are one machine, on which the stack may be cut only at seams."""

from collections.abc import Sequence
from dataclasses import replace

from spanwise.checkpoint.model import Checkpoint
from spanwise.findings import SpanwiseError, listing, refusal, summary
from spanwise.machine.gpus import Gpu
from spanwise.planning.blocks import DeviceMap
from spanwise.planning.demand import Demand
from spanwise.planning.plan import Plan
from spanwise.planning.seams import Seams
from spanwise.units import counted, format_size

CPU = -1  # the index of the `Gpu` that stands for a rank's processor and memory
ELSEWHERE = "meta"  # in a rank's device map, the place of what another rank holds
Holdings = Sequence[Sequence[Gpu]]  # each rank's GPUs, by its own indices


def as_one_machine(holdings: Holdings) -> list[Gpu]:
    return [replace(gpu, index=index, stage=rank) for index, (rank, gpu) in enumerate(_in_order(holdings))]


def seams_for(checkpoint: Checkpoint, demand: Demand, stages: int, context: int) -> Seams:
    """Raises if there aren't enough."""
    if checkpoint.config.is_encoder_decoder:
        raise uncuttable(checkpoint.name, "it is an encoder-decoder")
    try:
        seams = demand.workload.seams(context)
    except Exception as error:  # a model's code can stop at a ghost in any way
        raise uncuttable(checkpoint.name, f"what its blocks share can't be traced ({summary(error)})") from error
    if len(seams.cuts) < stages - 1:
        why = listing(seams.ties, 2) or f"it has {counted(len(seams.stack), 'block')}"
        if not seams.cuts:
            raise uncuttable(checkpoint.name, why)
        message = f"{checkpoint.name} can't be cut into {stages} stages: {why}."
        raise refusal("split-block", message, f"use at most {len(seams.cuts) + 1}")
    # `generate()` asks the cache at home how long each kind of layer is.
    later = frozenset(cut for cut in seams.cuts if cut >= seams.all_kinds)
    return replace(seams, cuts=later) if len(later) >= stages - 1 else seams


def uncuttable(name: str, why: str) -> SpanwiseError:
    fix = "serve it from one process, which splits any model over the GPUs of one machine"
    return refusal("split-block", f"{name} can't be cut into stages: {why}.", fix)


def part_of(plan: Plan, holdings: Holdings, rank: int) -> Plan:
    """What one rank loads, by its own indices. Its first GPU is its home."""
    own = {index: gpu.index for index, (holder, gpu) in enumerate(_in_order(holdings)) if holder == rank}
    places: DeviceMap = {name: own.get(int(place), ELSEWHERE) for name, place in plan.device_map.items()}
    places = {name: "cpu" if place == CPU else place for name, place in places.items()}
    shares = tuple(replace(share, index=own[share.index]) for share in plan.gpus if share.index in own)
    return replace(plan, device_map=dict(sorted(places.items(), key=lambda entry: entry[1] == ELSEWHERE)), gpus=shares)


def describe(plan: Plan, holdings: Holdings) -> list[str]:
    """A line for each GPU of the plan, after the index that the plan's findings have for it."""
    lines = []
    for share, (rank, gpu) in zip(plan.gpus, _in_order(holdings), strict=True):
        device = "CPU" if gpu.index == CPU else f"GPU {gpu.index} ({gpu.name})"
        holds = f"{counted(len(share.blocks), 'block')}, {format_size(share.needed)} of {format_size(share.available)}"
        lines.append(f"{share.index}: rank {rank}, {device}: {holds}")
    return lines


def _in_order(holdings: Holdings) -> list[tuple[int, Gpu]]:
    return [(rank, gpu) for rank, gpus in enumerate(holdings) for gpu in gpus]
