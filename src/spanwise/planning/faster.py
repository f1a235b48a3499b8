"""Says when another layout is likely to be much faster than a plan's. It traces nothing, so it takes no time."""

from collections.abc import Iterator, Sequence

from spanwise.hardware.attention import AMPERE
from spanwise.hardware.gpus import Gpu
from spanwise.hardware.roofline import KERNEL_SECONDS, reduction_seconds
from spanwise.planning.gpu_selection import allowed, available
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.pipeline import on_one_machine
from spanwise.planning.plan import Plan
from spanwise.planning.speed import SpeedModel
from spanwise.planning.work import Step

_MUCH = 1.25  # times as fast
_REDUCTIONS = 2  # for each block


def faster_layouts(plan: Plan, needs: MemoryNeeds, machine: Sequence[Gpu]) -> str | None:
    """The advice for a plan of one engine in one process, which is on some of the `machine`'s GPUs."""
    options = needs.options
    is_free = options.device_map is None and not (plan.ranks or plan.replicas)
    if not (is_free and plan.speed and plan.prefill_chunk) or plan.cpu_weights:
        return None
    by_index = {gpu.index: gpu for gpu in allowed(machine, options)}
    used = [by_index.pop(each.index) for each in plan.gpus]
    has_old = any(gpu.capability < AMPERE for gpu in used)
    spare = [gpu for gpu in by_index.values() if (gpu.capability < AMPERE) <= has_old]  # or the dtype might change
    spare.sort(key=lambda gpu: -gpu.peaks.bandwidth)
    gains = {
        "one user": max(_with_tensor_parallelism(plan, needs, used, spare), default=None),
        "many users": max(_for_many_users(plan, needs, used, spare), default=None),
    }
    advice = [
        f"{best[1]}, about {best[0]:.1f} times for {who}" for who, best in gains.items() if best and best[0] >= _MUCH
    ]
    return f"likely with {'; or '.join(advice)}. spanwise tune measures that" if advice else None


def _with_tensor_parallelism(
    plan: Plan, needs: MemoryNeeds, used: list[Gpu], spare: list[Gpu]
) -> Iterator[tuple[float, str]]:
    """If every module can be cut. The plan's GPUs hold the model, so they do with more."""
    gpus, step = [*used, *spare], Step(1, 1, plan.context - 1)
    speed = SpeedModel(needs, gpus, plan.context)
    launches = speed.kernels(plan.device_map) * KERNEL_SECONDS
    alone = [speed.seconds({"": gpu.index}, step) - launches for gpu in gpus]
    hidden = getattr(needs.model.config.get_text_config(), "hidden_size", 0) * needs.model.dtype.itemsize
    blocks = sum(map(bool, needs.block_caches(plan.context, used[0].capability)))
    for count in range(max(len(used), 2), len(gpus) + 1):
        reductions = _REDUCTIONS * blocks * reduction_seconds(hidden, count)
        seconds = 1 / sum(1 / each for each in alone[:count]) + launches + reductions
        yield speed.seconds(plan.device_map, step) / seconds, f"--tensor-parallel {count}"


def _for_many_users(plan: Plan, needs: MemoryNeeds, used: list[Gpu], spare: list[Gpu]) -> Iterator[tuple[float, str]]:
    """Under a full load. Replicas on the spare GPUs that have room for one, or else a stage for each GPU."""
    speed = SpeedModel(needs, [*used, *spare], plan.context)
    largest = max(each.needed for each in plan.gpus)
    roomy = [gpu for gpu in spare if available(gpu, needs.options) >= largest]
    copies = [roomy[start : start + len(used)] for start in range(0, len(roomy) - len(used) + 1, len(used))]
    if copies:
        others = sum(1 / speed.cost({"": own[-1].index}) for own in copies)
        yield 1 + others * speed.cost(plan.device_map), f"--replicas {1 + len(copies)}"
    if len(used) > 1:
        staged = SpeedModel(needs, on_one_machine([[gpu] for gpu in used]), plan.context)
        yield speed.cost(plan.device_map) / staged.cost(plan.device_map), f"--stages {len(used)}"
