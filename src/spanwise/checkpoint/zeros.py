"""Finds, by sampling, the stretches of zeros that an interrupted download leaves in a file of the right length.

Weights can be zero on purpose: a bias, an untrained LoRA matrix, the rows that pad a vocabulary. But those zeros begin
and end with a tensor or a row, and a download stops anywhere. Where a file's zeros do keep to rows, they are
compared with the same tensor in other layers.
"""

import math
import os
import re
import zipfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_SAMPLES, _WINDOW = 1024, 4096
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
    """The offset at which zeros begin that can't be weights, and the name of the tensor there.

    Bytes that belong to none of the `extents` may be anything.
    """
    extents = sorted((each for each in extents if each.stop > each.start), key=lambda each: each.start)
    for start, stop in _stretches(file, extents[0].start, extents[-1].stop) if extents else ():
        first = bisect_right(extents, start, key=lambda each: each.stop)
        end = bisect_right(extents, stop - 1, key=lambda each: each.start)
        if not (taken := extents[first:end]):
            continue
        others, start, stop = [*extents[:first], *extents[end:]], max(start, taken[0].start), min(stop, taken[-1].stop)
        if stop == extents[-1].stop:
            unlike = any(_is_unlike_its_peers(file, each, start, others) for each in taken)
            is_damage = unlike or _covers_too_much(taken, start)
        else:
            is_damage = _ends_inside_a_row(file, taken[-1], stop) or _takes_a_layer(file, taken, others, start, stop)
        if is_damage or _cuts_a_row(file, taken[0], start):
            return start, taken[0].name
    return None


def find_damaged_member(path: Path) -> str | None:
    """For a `.bin` file, which is a zip archive: a member that has a stretch of zeros and fails its checksum."""
    with path.open("rb", buffering=0) as file, zipfile.ZipFile(path) as archive:
        members = sorted(archive.infolist(), key=lambda each: each.header_offset)
        suspects = {
            bisect_right(members, offset, key=lambda each: each.header_offset) - 1
            for start, stop in _stretches(file, 0, archive.start_dir)
            for offset in (start, (start + stop) // 2, stop - 1)
        }
        for member in (members[index] for index in sorted(suspects)):
            try:
                with archive.open(member) as content:
                    while member.CRC and content.read(_WINDOW * _WINDOW):  # PyTorch can be told to write no checksums
                        pass
            except zipfile.BadZipFile:
                return member.filename
    return None


def _stretches(file: BinaryIO, first: int, end: int) -> Iterator[tuple[int, int]]:
    """Where the zeros begin and end around each sample that has nothing else."""
    step = max((end - first) // _SAMPLES, _WINDOW)
    offsets = sorted({*range(first, end - _WINDOW, step), *_holes(file, first, end), max(end - _SHORTEST, first)})
    known, start = first, None  # `known`: the previous sample
    for offset in offsets:
        has_data = any(_read(file, offset, min(_WINDOW, end - offset)))
        if has_data and start is not None:
            yield start, _end_of_zeros(file, known, offset + _WINDOW)
            start = None
        elif not has_data and start is None:
            start = _start_of_zeros(file, known, offset)
        known = offset
    if start is not None:
        yield start, end


def _holes(file: BinaryIO, offset: int, end: int) -> Iterator[int]:
    """The places that the file system knows to be unwritten, however short they are."""
    with suppress(AttributeError, OSError):  # not every system tells
        for _ in range(_SAMPLES):
            if (offset := file.seek(offset, os.SEEK_HOLE)) >= end:
                return
            yield offset
            offset = file.seek(offset, os.SEEK_DATA)


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _start_of_zeros(file: BinaryIO, low: int, high: int) -> int:
    """Where the zeros that reach `high` begin, at `low` or later, supposing that no data lies among them."""
    while high - low > _WINDOW:
        middle = (low + high) // 2
        low, high = (middle, high) if any(_read(file, middle, min(_WINDOW, high - middle))) else (low, middle)
    return low + len(_read(file, low, high - low).rstrip(b"\0"))


def _end_of_zeros(file: BinaryIO, low: int, high: int) -> int:
    """Where the zeros that fill the window at `low` end, before `high`."""
    while high - low > 2 * _WINDOW:
        middle = (low + high - _WINDOW) // 2
        low, high = (low, middle + _WINDOW) if any(_read(file, middle, _WINDOW)) else (middle, high)
    data = _read(file, low, high - low)
    return low + len(data) - len(data.lstrip(b"\0"))


def _ends_inside_a_row(file: BinaryIO, extent: Extent, stop: int) -> bool:
    """Whether the zeros end inside a row, after columns that are full of numbers in the next row."""
    taken = min((stop - extent.start) % extent.row_size, _WINDOW)
    after = stop + extent.row_size
    if taken < _SHORTEST or after > extent.stop:
        return False
    row_end = after - (stop - extent.start) % extent.row_size
    sparsity = max(_share_of_zeros(file, stop, min(stop + _WINDOW, end)) for end in (row_end, extent.stop))
    by_chance = sparsity ** (taken / 4) > 1e-9
    return not by_chance and _share_of_zeros(file, after - taken, after) < 0.7


def _takes_a_layer(file: BinaryIO, taken: Sequence[Extent], others: Sequence[Extent], start: int, stop: int) -> bool:
    """Whether the zeros cover a matrix, and a norm's scale that no other layer has as zeros."""
    whole = [each for each in taken if start <= each.start and each.stop <= stop]
    norms = (each for each in whole if each.kind == "norm")
    return any(each.is_matrix for each in whole) and any(_is_unlike_its_peers(file, n, start, others) for n in norms)


def _cuts_a_row(file: BinaryIO, extent: Extent, start: int) -> bool:
    """Whether the zeros begin inside a row, at columns that are full of numbers in the row before."""
    rest = min(-(start - extent.start) % extent.row_size, _WINDOW)
    before = start - (extent.row_size if start - extent.row_size >= extent.start else rest)
    if rest < _SHORTEST or before < extent.start or extent.name.endswith("bias"):
        return False
    row_start = start - (start - extent.start) % extent.row_size
    sparsity = max(_share_of_zeros(file, max(start - _WINDOW, first), start) for first in (row_start, extent.start))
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
