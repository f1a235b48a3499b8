"""Times or counts either side's answers, in the same way for both."""

import statistics
import time
from collections.abc import Callable, Sequence

from spanwise.diagnostics.bench.job import CONCURRENCIES, Meter, Send, Size, Stage, Workload
from spanwise.diagnostics.bench.report import Figures, MixedFigures
from spanwise.utils.units import counted

# Takes the size of each request. The result answers them all at once, and returns when the host has every token.
Prepare = Callable[[Sequence[Size]], Callable[[], object]]
Share = Callable[[], float | None]  # of the running requests that were in a step, during the last answers

_ROUNDS = 3
_ENOUGH_SECONDS = 15  # after which no further round starts
_SHORT_ANSWER = 2  # tokens: a prefill, and the first decode step
_WARM_UP_DIVISOR = 8  # of the mixed answers' lengths


def measure(prepare: Prepare, workload: Workload, meter: Meter | None, send: Send, share: Share | None = None) -> None:
    """Send the `Figures` for each number of requests, and then the `MixedFigures`."""
    for requests in CONCURRENCIES:
        stage = Stage(f"answering {counted(requests, 'request')}")
        sizes = workload.uniform(requests, workload.new_tokens)
        send(stage)
        prepare(sizes)()  # kernels are compiled, and plans made, for every shape that follows
        send(stage)
        if workload.timed:
            first, whole = median_seconds(prepare, workload.uniform(requests, 1), sizes)
            send(Figures(requests, requests * workload.new_tokens / whole, first_token_seconds=first))
        elif meter:
            send(_counts(prepare, workload, requests, meter))
    if workload.timed or share:
        _measure_mixed(prepare, workload, send, share)


def _measure_mixed(prepare: Prepare, workload: Workload, send: Send, share: Share | None) -> None:
    sizes, speed = workload.mixed(), None
    send(stage := Stage(f"answering {len(sizes)} requests of mixed lengths"))
    if workload.timed:
        prepare([Size(prompt, 1 + answer // _WARM_UP_DIVISOR) for prompt, answer in sizes])()
        send(stage)
        speed = sum(size.new_tokens for size in sizes) / median_seconds(prepare, sizes)[0]
    else:
        prepare(sizes)()
    send(MixedFigures(len(sizes), speed, share() if share else None))


def median_seconds(prepare: Prepare, *runs: Sequence[Size]) -> list[float]:
    """The median time of each run. They take turns."""

    def once(sizes: Sequence[Size]) -> float:
        answer, start = prepare(sizes), time.perf_counter()
        answer()
        return time.perf_counter() - start

    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS and sum(map(sum, rounds)) < _ENOUGH_SECONDS:
        rounds.append([*map(once, runs)])
    return [*map(statistics.median, zip(*rounds, strict=True))]


def _counts(prepare: Prepare, workload: Workload, requests: int, meter: Meter) -> Figures:
    """A long answer's cost less a short one's is that of steady decode steps: the set-up and the prefill cancel out."""

    def cost(tokens: int) -> list[int]:
        answer, before = prepare(workload.uniform(requests, tokens)), meter()
        answer()
        return [now - then for now, then in zip(meter(), before, strict=True)]

    pairs = zip(cost(workload.new_tokens), cost(_SHORT_ANSWER), strict=True)
    launches, syncs = ((long - short) / (workload.new_tokens - _SHORT_ANSWER) for long, short in pairs)
    return Figures(requests, launches=launches, syncs=syncs)
