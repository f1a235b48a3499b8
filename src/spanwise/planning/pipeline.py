"""Plans a pipeline: all its ranks' GPUs count as one machine, and a stage may end only at a split point."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from spanwise.checkpoint.adapters import needs_wrapper, read_adapter_config
from spanwise.checkpoint.model import Checkpoint
from spanwise.config import LoadOptions
from spanwise.findings import SpanwiseError, listing, raise_errors, refusal, summary
from spanwise.hardware.attention import AMPERE
from spanwise.hardware.gpus import Gpu
from spanwise.planning.gpu_selection import allowed, available, check_kernels, reserve
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.plan import Place, Plan
from spanwise.planning.tracing.split_points import SplitPoints
from spanwise.utils.units import counted, format_size

CPU = -1  # the index of the `Gpu` that represents a rank's CPU and host memory
OTHER_RANK = "meta"  # in a rank's device map, the place of what another rank holds
GpusByRank = Sequence[Sequence[Gpu]]  # each rank's GPUs, by its own indices


def divide_gpus(machine: Sequence[Gpu], options: LoadOptions, ranks: int) -> list[list[Gpu]]:
    """A machine's GPUs among its ranks, in order. Empty if it has none to use."""
    everything = replace(options, gpus=options.gpus or "all")
    gpus = allowed(machine, everything)
    raise_errors(check_kernels(machine, gpus, everything))
    if 0 < len(gpus) < ranks:
        message = f"each stage needs a GPU, and {counted(ranks, 'stage')} have {counted(len(gpus), 'GPU')}."
        raise refusal("gpu-missing", message, "start fewer stages on this machine")
    return _dealt([limited(gpu, options) for gpu in gpus], ranks)


def without_old_cards(gpus_by_rank: GpusByRank) -> list[list[Gpu]]:
    """One machine's GPUs, divided anew without those before Ampere. Empty if none is, or too few would be left."""
    gpus = [gpu for _, gpu in _in_order(gpus_by_rank)]
    newer = [gpu for gpu in gpus if gpu.capability >= AMPERE]
    return _dealt(newer, len(gpus_by_rank)) if len(gpus_by_rank) <= len(newer) < len(gpus) else []


def _dealt(gpus: list[Gpu], ranks: int) -> list[list[Gpu]]:
    bounds = pairwise(len(gpus) * number // ranks for number in range(ranks + 1))
    return [gpus[start:stop] for start, stop in bounds if gpus]


def limited(gpu: Gpu, options: LoadOptions) -> Gpu:
    """The GPU with no more free memory than `--max-memory` allows, since each rank has its own value of that."""
    return replace(gpu, free=min(gpu.free, available(gpu, options) + reserve(gpu)))


def merge_ranks(gpus_by_rank: GpusByRank) -> list[Gpu]:
    """All the ranks' GPUs as one list, renumbered, each with its rank as its `stage`."""
    return [replace(gpu, index=index, stage=rank) for index, (rank, gpu) in enumerate(_in_order(gpus_by_rank))]


def on_one_machine(gpus_by_rank: GpusByRank) -> list[Gpu]:
    """As `merge_ranks`, for ranks that share a machine: the GPUs keep the indices that their user knows them by."""
    return [replace(gpu, stage=rank) for rank, gpu in _in_order(gpus_by_rank)]


def split_points_for(checkpoint: Checkpoint, needs: MemoryNeeds, stages: int, planned_context: int) -> SplitPoints:
    """Where the model can be cut into stages. Raises if there are too few such places."""
    if checkpoint.config.is_encoder_decoder:
        raise uncuttable(checkpoint.name, "it is an encoder-decoder")
    if checkpoint.adapter and needs_wrapper(read_adapter_config(checkpoint.adapter)):
        raise uncuttable(checkpoint.name, "its adapter works on each prompt as a whole")
    try:
        split_points = needs.whole_profiler.split_points(planned_context)
    except Exception as error:  # a model's code can fail on a fake tensor in any way
        raise uncuttable(checkpoint.name, f"what its blocks share can't be traced ({summary(error)})") from error
    if len(split_points.cuts) < stages - 1:
        why = listing(split_points.ties, 2) or f"it has {counted(len(split_points.stack), 'block')}"
        if not split_points.cuts:
            raise uncuttable(checkpoint.name, why)
        message = f"{checkpoint.name} can't be cut into {stages} stages: {why}."
        raise refusal("split-block", message, f"use at most {len(split_points.cuts) + 1}")
    # `generate()` asks rank 0's cache for the length of each kind of layer, so rank 0 needs one of each kind.
    later = frozenset(cut for cut in split_points.cuts if cut >= split_points.all_kinds)
    return replace(split_points, cuts=later) if len(later) >= stages - 1 else split_points


def uncuttable(name: str, why: str) -> SpanwiseError:
    fix = "serve it from one process, which splits any model over the GPUs of one machine"
    return refusal("split-block", f"{name} can't be cut into stages: {why}.", fix)


def plan_for_rank(plan: Plan, gpus_by_rank: GpusByRank, rank: int) -> Plan:
    """The part of a plan that one rank loads, with its own GPU indices. Its first GPU is its main device."""
    own = {index: gpu.index for index, (holder, gpu) in enumerate(_in_order(gpus_by_rank)) if holder == rank}
    here: dict[Place, Place] = {index: "cpu" if local == CPU else local for index, local in own.items()}
    if rank == 0:  # which has the embedding, if that stays in host memory
        here["cpu"] = "cpu"
    places = {name: here.get(place, OTHER_RANK) for name, place in plan.device_map.items()}
    allocations = tuple(
        replace(allocation, index=own[allocation.index]) for allocation in plan.gpus if allocation.index in own
    )
    return replace(
        plan, device_map=dict(sorted(places.items(), key=lambda entry: entry[1] == OTHER_RANK)), gpus=allocations
    )


def describe(plan: Plan, gpus_by_rank: GpusByRank) -> list[str]:
    """A line for each GPU of a pipeline's plan, starting with the index that the plan's findings use for it."""
    lines = []
    for allocation, (rank, gpu) in zip(plan.gpus, _in_order(gpus_by_rank), strict=True):
        device = "CPU" if gpu.index == CPU else f"GPU {gpu.index} ({gpu.name})"
        memory = f"{format_size(allocation.needed)} of {format_size(allocation.available)}"
        lines.append(f"{allocation.index}: rank {rank}, {device}: {counted(len(allocation.blocks), 'block')}, {memory}")
    return lines


def _in_order(gpus_by_rank: GpusByRank) -> list[tuple[int, Gpu]]:
    return [(rank, gpu) for rank, gpus in enumerate(gpus_by_rank) for gpu in gpus]
