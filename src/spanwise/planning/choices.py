"""Says which of a model's GGUF files fit. It goes by their sizes, since planning each would take minutes on the Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from spanwise.checkpoint.gguf.naming import NoChoice
from spanwise.config import LoadOptions
from spanwise.hardware.gpus import Gpu
from spanwise.planning.gpu_selection import allowed, available
from spanwise.planning.host import host_room
from spanwise.utils.units import counted, format_size

_WITH_CONTEXT = 1.1  # times a file's size, for a short context's cache and activations


@contextmanager
def saying_which_fit(machine: Sequence[Gpu], options: LoadOptions) -> Iterator[None]:
    try:
        yield
    except NoChoice as error:
        rooms = [*accumulate(sorted((available(gpu, options) for gpu in allowed(machine, options)), reverse=True))]
        host = host_room(options)
        raise NoChoice.of(error.problem, error.choices, lambda size: _fit(size, rooms, host)) from None


def _fit(size: int, rooms: Sequence[int], host: int) -> str:
    """`rooms` has the bytes of the roomiest GPU, of the two roomiest, and so on."""
    needed = size * _WITH_CONTEXT
    for count, room in enumerate(rooms, 1):
        if needed <= room:
            return f"fits {counted(count, 'GPU')}, leaving {format_size(room - size)} for the context"
    if needed > max(rooms, default=0) + host:
        return "too large"
    return "needs --offload" if rooms else "fits the CPU's memory"
