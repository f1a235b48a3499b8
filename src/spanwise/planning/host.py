"""Whether the host's memory holds the weights that a plan puts on the CPU."""

from collections.abc import Iterator
from contextvars import ContextVar

from spanwise.config import LoadOptions
from spanwise.findings import Finding
from spanwise.hardware.host import available_memory
from spanwise.utils.units import format_size

# For a plan of what will be free once other models have been unloaded.
assumed_host_room: ContextVar[int | None] = ContextVar("assumed_host_room", default=None)


def host_room(options: LoadOptions) -> int:
    """The bytes that can be had without the process being killed, within `max_memory`."""
    if (room := assumed_host_room.get()) is None:
        room = available_memory(with_swap=True)
    return room if options.host_limit is None else min(room, options.host_limit)


def check_host(cpu_weights: int, options: LoadOptions, has_gpus: bool, embedding: int = 0) -> Iterator[Finding]:
    """`embedding` has the bytes of one that stays in host memory, which slows nothing down."""
    size, room = format_size(cpu_weights), host_room(options)
    if (total := cpu_weights + embedding) > room:
        message = (
            f"the weights on the CPU take {format_size(total)} of host memory, and {format_size(room)} is available."
        )
        fix = "free some, or use more GPUs" if has_gpus else "use GPUs; to plan for some, add --simulate 2xRTX4090"
        yield Finding("out-of-memory", message, fix)
    elif cpu_weights and has_gpus:
        message = f"{size} of the weights run on the CPU, much more slowly. The host needs that much free memory."
        yield Finding("offload", message, severity="warning")
