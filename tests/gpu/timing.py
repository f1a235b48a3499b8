"""Times work on a GPU, for comparison with its roofline. Checks use it through the `against_roofline` fixture."""

import torch

from spanwise.utils.units import MiB

_REPEATS = 20
_BEYOND_THE_CACHE = 256 * MiB  # twice the largest L2 cache


def seconds_of(run, in_graph, rehearsal):
    """The GPU's time for `run()`, with nothing of its data in the cache, as when a whole model's layers take turns.

    It is the shortest of several runs, because other checks take their turns on the card too.
    """
    run()  # which compiles its kernels
    if in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        run = graph.replay
    other_data = torch.zeros(1 if rehearsal else _BEYOND_THE_CACHE // 4, device="cuda")
    times = []
    for _ in range(1 if rehearsal else _REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        other_data.sum()  # this also keeps the GPU busy while the host launches what follows
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)
