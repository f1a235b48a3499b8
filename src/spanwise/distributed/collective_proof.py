"""The start-up test of a fast collective: fresh random data at several sizes, eagerly and in a CUDA graph.

All ranks draw all the data from one seed, so each knows what it must get without asking another.
"""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor

from spanwise.sharding.rule import Ranks
from spanwise.utils.units import KiB, MiB, format_size

# NCCL changes its protocol with the size, and the largest wraps around its buffers.
_CASES = ((12, torch.float32), (10 * KiB, torch.bfloat16), (300 * KiB, torch.float16), (5 * MiB, torch.float32))
_REPLAYS = 2  # the second shows a graph that gives old results
_EXACT = 256  # every dtype holds the whole numbers up to this


def prove(ranks: Ranks, device: torch.device, seed: int) -> tuple[str | None, str]:
    """What went wrong, if anything, and a digest of rounded sums that must be the same on every rank.

    It goes on after a wrong result, since the other ranks may have seen none.
    """
    generator = torch.Generator().manual_seed(seed)
    cases = [_Case(ranks, device, generator, size, dtype) for size, dtype in _CASES]
    failures = list(_failures(cases))
    fractions = torch.randn(ranks.size, 4096, generator=generator)[ranks.rank].to(device, torch.bfloat16)
    sums = ranks.all_reduce(fractions).cpu().float().numpy().tobytes()
    return next(iter(failures), None), hashlib.sha256(sums).hexdigest()


class _Case:
    def __init__(
        self, ranks: Ranks, device: torch.device, generator: torch.Generator, size: int, dtype: torch.dtype
    ) -> None:
        self._ranks, self._generator, self.size = ranks, generator, size
        self._input = torch.empty(size // dtype.itemsize, dtype=dtype, device=device)
        self._widths = [len(self._input) - rank % 2 for rank in range(ranks.size)]
        self._terms: list[Tensor] = []
        self._results: list[Tensor | None] = []

    def refill(self) -> None:
        """Each rank's term is the same random numbers, shifted by its number. They are whole, so sums are exact."""
        count, ranks, most = len(self._input), self._ranks.size, max(_EXACT // self._ranks.size, 1)
        numbers = torch.randint(-most, most + 1, (count + ranks,), generator=self._generator, dtype=self._input.dtype)
        self._terms = [numbers[rank : rank + count] for rank in range(ranks)]
        self._input.copy_(self._terms[self._ranks.rank])

    def run(self) -> None:
        ranks, own = self._ranks, self._input
        part = own[: self._widths[ranks.rank]]
        self._results = [ranks.all_reduce(own.clone()), ranks.broadcast(own.clone()), ranks.gather(part, self._widths)]

    def is_right(self) -> bool:
        first, *others = self._terms
        parts = [term[:width] for term, width in zip(self._terms, self._widths, strict=True)]
        pairs = zip(self._results, (sum(others, first), first, torch.cat(parts)), strict=True)
        return all(result is None or torch.equal(result.cpu(), expected) for result, expected in pairs)


def _failures(cases: list[_Case]) -> Iterator[str]:
    def wrong(tried: list[_Case], how: str = "") -> list[str]:
        return [f"gave wrong numbers for {format_size(case.size)}{how}" for case in tried if not case.is_right()]

    for case in cases:
        case.refill()
        case.run()
    yield from wrong(cases)
    captured, graph = cases[:-1], torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            for case in captured:
                case.run()
        for _ in range(_REPLAYS):
            for case in captured:
                case.refill()
            graph.replay()
            yield from wrong(captured, " in a graph")
        torch.cuda.synchronize()
    finally:
        graph.reset()
