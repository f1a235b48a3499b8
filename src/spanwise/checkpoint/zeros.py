"""Finds, by sampling, the stretches of zeros that an interrupted download leaves in a file of the right length.

Weights can be zero on purpose: a bias, an untrained LoRA matrix, the rows that pad a vocabulary. But those zeros begin
where a tensor or a row begins, and a download stops anywhere. Where a file's zeros do begin with a row, they are
compared with the same tensor in other layers.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

_SAMPLES, _WINDOW = 64, 4096
_SHORTEST = 32  # the fewest zero bytes that are looked into
_VOCABULARY = re.compile(r"embed_tokens|embed_out|lm_head|wte|word_embeddings|tok_embeddings|output(_layer)?\.weight")


@dataclass(frozen=True)
class Extent:
    """Where a tensor's bytes are in its file."""

    name: str
    shape: Sequence[int]
    start: int
    stop: int

    @property
    def kind(self) -> str:
        """What it has in common with the same tensor of another layer."""
        return "norm" if re.search(r"(norm|\bln_\w+)\.weight$", self.name) else re.sub(r"\d+", "#", self.name)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1 and min(self.shape[-2:]) > 1

    @property
    def row_size(self) -> int:
        return (
            (self.stop - self.start) * self.shape[-1] // math.prod(self.shape)
            if self.is_matrix
            else self.stop - self.start
        )


def find_unwritten(file: BinaryIO, extents: Sequence[Extent]) -> tuple[int, str] | None:
    """The offset at which zeros begin that can't be weights, and the name of the tensor there."""
    extents = sorted((each for each in extents if each.stop > each.start), key=lambda each: each.start)
    if not extents:
        return None
    first, end = extents[0].start, extents[-1].stop
    step, known = max((end - first) // _SAMPLES, _WINDOW), first  # `known`: zeros before this have been judged
    for offset in (*range(first, end - _WINDOW, step), max(end - _SHORTEST, first)):
        if any(_read(file, offset, min(_WINDOW, end - offset))):
            known = offset
            continue
        start = _start_of_zeros(file, known, offset)
        index = bisect_right(extents, start, key=lambda each: each.start) - 1
        tail = extents[index:] if offset >= end - _SHORTEST else ()
        unlike = any(_is_unlike_its_peers(file, each, start, extents[:index]) for each in tail)
        if unlike or _cuts_a_row(file, extents[index], start) or _covers_too_much(tail, start):
            return start, extents[index].name
    return None


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _start_of_zeros(file: BinaryIO, low: int, high: int) -> int:
    """Where the zeros that reach `high` begin, at `low` or later, supposing that no data lies among them."""
    while high - low > _WINDOW:
        middle = (low + high) // 2
        low, high = (middle, high) if any(_read(file, middle, min(_WINDOW, high - middle))) else (low, middle)
    return low + len(_read(file, low, high - low).rstrip(b"\0"))


def _cuts_a_row(file: BinaryIO, extent: Extent, start: int) -> bool:
    """Whether the zeros begin inside a row, at columns that are full of numbers in the row before."""
    rest = min(-(start - extent.start) % extent.row_size, _WINDOW)
    before = start - (extent.row_size if start - extent.row_size >= extent.start else rest)
    if rest < _SHORTEST or before < extent.start or extent.name.endswith("bias"):
        return False
    sparsity = _share_of_zeros(file, max(start - _WINDOW, extent.start), start)
    by_chance = sparsity ** (rest / 4) > 1e-9  # that so many weights in a row were pruned
    return not by_chance and _share_of_zeros(file, before, before + rest) < 0.7  # float32 from bfloat16 is half zeros


def _share_of_zeros(file: BinaryIO, start: int, stop: int) -> float:
    return _read(file, start, stop - start).count(0) / (stop - start)


def _is_unlike_its_peers(file: BinaryIO, extent: Extent, start: int, others: Sequence[Extent]) -> bool:
    """Whether zeros from `start` take a norm's scale or a matrix's last rows, which no other layer has as zeros."""
    is_cut = extent.is_matrix and extent.start < start <= extent.stop - 2 * extent.row_size
    peers = [each for each in others if (each.kind, each.shape) == (extent.kind, extent.shape)]
    ends = (_read(file, each.stop - _SHORTEST, _SHORTEST) for each in peers)
    is_in_a_layer = "#" in extent.kind  # so it isn't a padded vocabulary
    return ((is_cut and is_in_a_layer) or (extent.kind == "norm" and bool(peers))) and all(map(any, ends))


def _covers_too_much(extents: Sequence[Extent], start: int) -> bool:
    """Whether zeros from `start` to the end of the file take several matrices, or most of a vocabulary."""
    matrices = [each for each in extents if each.is_matrix and each.stop - start >= each.row_size]
    vocabularies = [each for each in matrices if _VOCABULARY.search(each.name) and "lora_" not in each.name]
    return len(matrices) > 1 or any(2 * (each.stop - start) > each.stop - each.start for each in vocabularies)
