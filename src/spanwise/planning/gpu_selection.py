"""Which GPUs to use, and how much of each."""

from collections.abc import Iterator, Sequence

import torch

from spanwise.config import LoadOptions
from spanwise.findings import Finding, refusal
from spanwise.hardware.attention import AMPERE
from spanwise.hardware.builds import build_for
from spanwise.hardware.gpus import Gpu
from spanwise.utils.units import GiB, counted

COLLECTIVE_MEMORY = GiB // 2  # that NCCL may take on a rank's GPU, outside PyTorch's allocator


def reserve(gpu: Gpu, options: LoadOptions | None = None) -> int:
    """The bytes left free for the CUDA context, the libraries' workspaces and the allocator's fragmentation.

    With `options` that ask for tensor parallelism, for NCCL too.
    """
    collective = min(COLLECTIVE_MEMORY, gpu.total // 8) if options and options.shard_count > 1 else 0
    return min(GiB // 2 + gpu.total // 50, gpu.total // 8) + collective


def available(gpu: Gpu, options: LoadOptions, cpu_weights: int = 0) -> int:
    """The bytes that a plan may use on a GPU. With unified memory, the weights on the CPU take from those."""
    ranks = 1 if options.chooses_gpus else max(list(options.gpus or ()).count(gpu.index), 1)  # that share it
    capacity = max(gpu.free // ranks - reserve(gpu, options) - cpu_weights * gpu.unified, 0)
    limit = options.memory_limit(gpu.index)
    return capacity if limit is None else min(capacity, limit // ranks)


def check_kernels(machine: Sequence[Gpu], chosen: Sequence[Gpu], options: LoadOptions) -> Iterator[Finding]:
    """Report cards that PyTorch has no kernels for: an error if one was named or no other is left, else a warning."""
    named = not options.chooses_gpus
    for gpu in chosen if named else machine:
        if not gpu.has_kernels:
            level = ".".join(map(str, gpu.capability))
            message = f"PyTorch {torch.__version__} has no kernels for GPU {gpu.index} ({gpu.name}, capability {level})"
            if named or not chosen:
                yield Finding("arch-unsupported", f"{message}.", build_for(gpu.capability))
            else:
                yield Finding(
                    "arch-unsupported", f"{message}, so it is left out.", build_for(gpu.capability), "warning"
                )


def roomiest_first(gpus: Sequence[Gpu], options: LoadOptions) -> list[Gpu]:
    """The others keep their order. So do all of a pipeline's."""
    main = gpus[0] if gpus[-1].stage else roomiest(gpus, options)[0]
    return [main, *(gpu for gpu in gpus if gpu is not main)]


def orders(gpus: Sequence[Gpu], options: LoadOptions) -> list[Sequence[Gpu]]:
    """The orders to try. The first GPU is the main device, so it is the roomiest unless the usual one comes close."""
    if options.shard_count > 1:
        return _for_ranks(gpus, options) if options.chooses_gpus else [gpus]
    by_room = roomiest_first(gpus, options)
    if not options.chooses_gpus or by_room[0] is gpus[0]:
        return [gpus]
    return [gpus, by_room] if 2 * available(gpus[0], options) >= available(by_room[0], options) else [by_room, gpus]


def _for_ranks(gpus: Sequence[Gpu], options: LoadOptions) -> list[Sequence[Gpu]]:
    """Sets of one GPU for each rank: the fastest, then with more and more of the roomiest in place of those.

    Rank 0 holds and does more than the others, so it gets the fastest, unless another has far more room.
    """
    count, room = options.shard_count, [available(gpu, options) for gpu in gpus]
    by_speed = sorted(range(len(gpus)), key=lambda at: (-gpus[at].peaks.bandwidth, 2 * room[at] < max(room)))
    found: list[Sequence[Gpu]] = []
    for fast in reversed(range(count + 1)):
        roomy = sorted(by_speed[fast:], key=lambda at: -room[at])[: count - fast]
        own = [gpus[at] for at in sorted(by_speed[:fast] + roomy, key=by_speed.index)]
        by_room = roomiest_first(own, options)
        is_cramped = 2 * available(own[0], options) < available(by_room[0], options)
        found += map(tuple, [by_room] if is_cramped else [own, by_room])
    return list(dict.fromkeys(found))


def roomiest(gpus: Sequence[Gpu], options: LoadOptions) -> list[Gpu]:
    return sorted(gpus, key=lambda gpu: -available(gpu, options))


def prefixes(ranked: Sequence[Gpu]) -> list[list[Gpu]]:
    """The first one, two, three..., each in the order of their indices."""
    return [sorted(ranked[: count + 1], key=lambda gpu: gpu.index) for count in range(len(ranked))]


def are_alike(gpus: Sequence[Gpu]) -> bool:
    """Whether they are equally fast."""
    return len({(gpu.peaks, gpu.capability) for gpu in gpus}) <= 1


def pools(machine: Sequence[Gpu], options: LoadOptions) -> list[list[Gpu]]:
    """The sets of GPUs to choose from. A card before Ampere may cost all their dtype, so the first set has none."""
    gpus = allowed(machine, options)
    modern = [gpu for gpu in gpus if gpu.capability >= AMPERE]
    ranks = options.shard_count
    if 0 < len(gpus) < ranks:
        message = f"each rank needs a GPU, and --tensor-parallel {ranks} has {counted(len(gpus), 'GPU')}."
        raise refusal("gpu-missing", message, f"--tensor-parallel {len(gpus)}")
    return [modern, gpus] if options.gpus is None and ranks <= len(modern) < len(gpus) else [gpus] * bool(gpus)


def candidates(machine: Sequence[Gpu], options: LoadOptions) -> list[list[Gpu]]:
    """The sets of GPUs to try by memory alone: the one that was asked for, or the roomiest one, two, three..."""
    gpus = allowed(machine, options)
    return prefixes(roomiest(gpus, options)) if options.gpus is None else [gpus] * bool(gpus)


def allowed(machine: Sequence[Gpu], options: LoadOptions) -> list[Gpu]:
    """The GPUs that were asked for, or else all that can be used."""
    if options.gpus is None or options.gpus == "all":
        return [gpu for gpu in machine if gpu.has_kernels and options.memory_limit(gpu.index) != 0]
    by_index = {gpu.index: gpu for gpu in machine}
    for index in options.gpus:
        if index not in by_index:
            present = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in machine)
            message = f"there is no GPU {index}: PyTorch sees {counted(len(machine), 'GPU')}"
            fix = f"choose from {present}" if machine else "leave out --gpus to run on the CPU"
            raise refusal("gpu-missing", f"{message}.", fix)
    return [by_index[index] for index in options.gpus]
