"""Words the reasons for a plan's choices, by topic."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from spanwise.config import DEFAULT_CONTEXT
from spanwise.findings import listing
from spanwise.hardware.attention import AMPERE
from spanwise.hardware.gpus import Gpu
from spanwise.planning.blocks import place_of
from spanwise.planning.gpu_selection import allowed, are_alike
from spanwise.planning.layout import Layout, PlacementProblem
from spanwise.planning.memory_needs import MemoryNeeds
from spanwise.planning.partitioner import FULLEST
from spanwise.planning.tensor_parallel import ShardedProblem
from spanwise.utils.units import counted, format_size


def placement_reasons(
    problem: PlacementProblem, layout: Layout, planned_context: int, machine: Sequence[Gpu]
) -> Iterator[tuple[str, str]]:
    options = problem.options
    if isinstance(problem, ShardedProblem):
        yield from _sharding_reasons(problem, layout, machine)
        return
    if options.device_map is not None:
        yield "gpus", "as the device map has them"
    elif problem.gpus:
        yield "gpus", _why_these(problem, layout, planned_context, machine) if options.gpus is None else "as asked"
        yield "split", f"whole blocks in order, {_how_split(problem)}"
    if problem.gpus and layout.cpu_weights and options.device_map is None:
        blocks = sum(layout.device_map.get(block.name) == "cpu" for block in problem.needs.blocks)
        experts = sum(any(name in layout.device_map for name in own) for own in problem.needs.experts)
        parts = [counted(blocks, "whole block")] * bool(blocks) + [
            f"the experts of {counted(experts, 'block')}"
        ] * bool(experts)
        yield "offload", f"{' and '.join(parts)}: as little as it takes"
    if streams := [each for each in layout.allocations if each.expert_buffer]:
        speeds = {gpu.index: gpu.upload_speed for gpu in problem.gpus}
        ways = (
            f"to GPU {each.index} for {each.streams_from:,} tokens or more, through a buffer of "
            f"{format_size(each.expert_buffer)} at about {speeds[each.index]:.2g} GB/s"
            for each in streams
        )
        yield "streaming", f"offloaded experts go a layer at a time {'; '.join(ways)}"
    if len(problem.gpus) > 1:
        direct = "each is tested at loading, and used if it passes"
        yield "links", direct if options.links == "direct" else "through the host, which no bad link can affect"


def _sharding_reasons(problem: ShardedProblem, layout: Layout, machine: Sequence[Gpu]) -> Iterator[tuple[str, str]]:
    if problem.gpus:
        usable = allowed(machine, problem.options)
        best = "the fastest that hold it" if layout.fits else "those that come closest"
        chosen = "all there are" if len(usable) == len(problem.gpus) else best
        not_old = "" if left_out(problem.gpus) else left_out(usable)
        yield "gpus", f"{chosen}{not_old}" if problem.options.chooses_gpus else "as asked"
    shares = "shares by each GPU's bandwidth, within its memory" if problem.gpus else "equal shares of the processor"
    yield "sharding", f"tensor parallelism, as asked, with {shares}; rank 0 also has the embedding and the sampler"
    if replicated := problem.sizes.sharding.replicated:
        kinds = dict.fromkeys(f"{name.rpartition('.')[2]} ({why})" for name, why in replicated.items())
        yield "replicated", f"every rank has the whole of {listing(kinds)}"
    if problem.gpus:
        direct = "each is tested at loading, and the ranks' sums use them if all pass"
        through_host = "the ranks' sums go through host memory, which no bad link can affect"
        yield "links", direct if problem.options.links == "direct" else through_host


def _why_these(problem: PlacementProblem, layout: Layout, planned_context: int, machine: Sequence[Gpu]) -> str:
    usable = allowed(machine, problem.options)
    not_old = "" if left_out(problem.gpus) else left_out(usable)
    if not layout.fits or layout.cpu_weights:
        return f"all the newer ones{not_old}" if not_old else "all there are"
    tokens = counted(planned_context, "token") + _for_room(problem, layout, planned_context)
    if are_alike(usable):
        return f"the fewest that hold {tokens}"
    longer = "" if problem.options.requested_context else ", unless others hold much more"
    return f"the fastest that hold {tokens}{longer}{not_old}"


def left_out(gpus: Sequence[Gpu]) -> str:
    """The clause that says why the cards before Ampere among these aren't used. Empty if there are none."""
    old = listing((f"GPU {gpu.index} ({gpu.name})" for gpu in gpus if gpu.capability < AMPERE), 3)
    return f"; not {old}, which would lack bfloat16 and the fast kernels" if old else ""


def _for_room(problem: PlacementProblem, layout: Layout, planned_context: int) -> str:
    """Whether the GPU that holds least is there only so that the others aren't full."""
    if len(problem.gpus) < 2 or not problem.needs.host_embedding:
        return ""
    least = min(layout.allocations, key=lambda allocation: allocation.needed).index
    others = replace(problem, gpus=[gpu for gpu in problem.gpus if gpu.index != least], by_speed=False)
    is_cramped = FULLEST < others.lay_out(planned_context, host_embedding=True).fullness <= 1
    return f" with room to spare, which there wouldn't be without GPU {least}" * is_cramped


def _how_split(problem: PlacementProblem) -> str:
    if not problem.by_speed:
        return "with the fullest GPU as empty as it can be"
    if problem.needs.split_points:
        return "with the stages as equal in time as their memory allows"
    how, main = "with the fastest GPUs filled first, and a tenth of each left free where there is room", problem.gpus[0]
    if problem.options.chooses_gpus and main.peaks < max(gpu.peaks for gpu in problem.gpus):
        how += f"; the slower GPU {main.index} comes first, since that leaves the others more room for blocks"
    return how


def size_reasons(
    problem: PlacementProblem, planned_context: int, longest: int | None, holds_more: bool, experts_kernel: str | None
) -> Iterator[tuple[str, str]]:
    options, needs = problem.options, problem.needs
    if needs.quantization and not needs.quantization.is_expanded:
        yield "quantization", _what_is_quantized(needs)
    if experts_kernel:
        yield "experts", f"{experts_kernel}, since the other kernel copies an expert for each token"
    if options.pools:
        yield "task", f"{options.task}: a step is one forward pass over a batch, with no KV cache"
    why = (
        "as asked"
        if options.requested_context
        else "the default"
        if planned_context == DEFAULT_CONTEXT
        else "the model's limit"
    )
    more = ", and more if --context asks for it" * holds_more
    has_longer = longest and longest > planned_context and problem.gpus
    yield "context", f"{why}; up to {longest:,} fit on these GPUs{more}" if has_longer else why


def _what_is_quantized(needs: MemoryNeeds) -> str:
    if needs.quantization and needs.quantization.stored:
        return "as saved; it stays packed, and activations aren't quantized" if needs.recipe else "as saved"
    layers = dict.fromkeys(needs.recipe.layers if needs.recipe else needs.library_layers, "quantized")
    rest = sum(size for name, size in needs.weights.by_name.items() if not place_of(name, layers))
    which = "linear layers" + " and experts" * any(name in layers for own in needs.experts for name in own)
    packings = {part.packing for parts in needs.recipe.layers.values() for part in parts} if needs.recipe else ()
    which += ", the smallest in 8 bits" * (len(packings) > 1)
    return f"the language model's {which}; the other {format_size(rest)} stay full-size"
