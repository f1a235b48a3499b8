"""A GGUF file's header: its metadata, and where its tensors are. It is read without torch, and without a download.

The format is described in https://github.com/ggml-org/ggml/blob/master/docs/gguf.md. No length in a file is trusted.
"""

import math
import re
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, Keys

from spanwise.checkpoint.gguf.filenames import part_names
from spanwise.checkpoint.hub import access_failure
from spanwise.checkpoint.source import LFS_FIX, LFS_POINTER, Source, no_such_path, stamp_of
from spanwise.checkpoint.zeros import Extent, find_unwritten
from spanwise.findings import SpanwiseError, listing, refusal, summary
from spanwise.utils.units import format_size

_BLOCK = re.compile(r"blk\.(\d+)\.")
_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_FIRST_READ, _MOST_AHEAD = 2**14, 2**22
_LONGEST_HEADER = 2**27  # the largest vocabularies take 16 MiB
_MOST_DIMENSIONS = 4
_COPY_AGAIN = "copy or download that file again"


class NewerType(IntEnum):
    """llama-quantize writes these, and the `gguf` package's releases may not have them yet."""

    Q1_0 = 41
    Q2_0 = 42


TensorType = GGMLQuantizationType | NewerType
# A block's elements and bytes.
BLOCK_SIZES: dict[TensorType, tuple[int, int]] = dict(
    [*GGML_QUANT_SIZES.items(), (NewerType.Q1_0, (128, 18)), (NewerType.Q2_0, (64, 18))]
)
_TYPES = {kind.value: kind for kind in BLOCK_SIZES}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in elements and in torch's order, which is the reverse of ggml's
    type: TensorType
    file: str  # the part that holds it
    offset: int  # from that file's start

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        elements, size = BLOCK_SIZES[self.type]
        return self.numel // elements * size


@dataclass(frozen=True)
class Header:
    """Readers of the same file share one, so nothing in it may be changed."""

    files: tuple[str, ...]  # its parts, by their names in the `Source`
    metadata: dict[str, Any] = field(repr=False)  # by full key, with lists for arrays
    tensors: dict[str, TensorInfo] = field(repr=False)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get(Keys.General.ARCHITECTURE, ""))


def read_header(source: Source, filename: str) -> Header:
    """The header of a file, joined over its parts. One that is missing, cut short or damaged is refused."""
    names = part_names(filename)
    if source.repository:  # files are often uploaded again, with their tensors at other offsets
        for name in names:
            source.repository.check_cache(source.in_repository(name))
    if absent := [name for name in names if source.size(name) is None]:
        raise _missing(source, absent, names)
    return _read_parts(_Parts.of(source, names))


def read_tensor(source: Source, tensor: TensorInfo) -> bytes:
    """The bytes of a small tensor, such as RoPE's factors. On the Hub, only they are fetched."""
    return source.read(tensor.file, tensor.offset, tensor.offset + tensor.size)


def block_of(tensor: str) -> int | None:
    """The number of the block that a tensor's name puts it in."""
    return int(block[1]) if (block := _BLOCK.match(tensor)) else None


def peek(source: Source, filename: str) -> dict[str, Any]:
    """The `general.` keys with which a file begins. They tell what it is, for a fraction of the header's cost."""
    try:
        return _peek(_Parts.of(source, (filename,)))
    except (SpanwiseError, OSError, EOFError, ValueError):  # whoever loads it is told why
        return {}


@dataclass(frozen=True)
class _Parts:
    names: tuple[str, ...]
    version: tuple[object, ...]  # changes whenever a part may have
    source: Source = field(compare=False)

    @classmethod
    def of(cls, source: Source, names: tuple[str, ...]) -> "_Parts":
        """A repository is listed anew for each load, so it stands for the version of a file that isn't cached."""
        stamps = (stamp_of(source.file(name, download=False)) for name in names)
        return cls(names, tuple(stamp or (source.repository, source.in_repository("")) for stamp in stamps), source)


@lru_cache(1024)  # a server lists its folder for every request
def _peek(parts: _Parts) -> dict[str, Any]:
    reader = _Reader(parts.source, parts.names[0])
    keys = takewhile(lambda key: key.startswith("general."), reader.keys(reader.counts()[1]))
    return {key: reader.value() for key in keys}


@lru_cache(4)
def _read_parts(parts: _Parts) -> Header:
    with ThreadPoolExecutor(1 if parts.source.folder else 8) as threads:
        headers = list(threads.map(lambda name: _read_part(parts.source, name), parts.names))
    metadata, first = headers[0].metadata, parts.names[0]
    if (count := metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) or 1) != len(headers):
        message = f"the header of {first} says that it comes in {count} part(s), but its name says {len(headers)}."
        raise refusal("checkpoint-damaged", message, "give the parts their names back: NAME-00001-of-0000N.gguf")
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    total = sum(len(header.tensors) for header in headers)
    numbers = [header.metadata.get(Keys.Split.LLM_KV_SPLIT_NO, 0) for header in headers]
    expected = metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, total) if count > 1 else total
    if numbers != list(range(count)) or not len(tensors) == total == expected:
        raise refusal("checkpoint-damaged", f"the parts of {first} don't belong together.", "download them all again")
    return Header(parts.names, metadata, tensors)


def _read_part(source: Source, filename: str) -> Header:
    where = f"{filename} in {source.name}"
    try:
        reader = _Reader(source, filename)
        tensor_count, key_count = reader.counts()
        metadata = {key: reader.value() for key in reader.keys(key_count)}
        tensors = reader.tensors(tensor_count, metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT))
        if path := source.file(filename, download=False):
            heads = {block_of(each.name) for each in tensors if ".nextn.eh_proj." in each.name}  # MTP's may be zeros
            needed = (each for each in tensors if block_of(each.name) not in heads)
            extents = [Extent(each.name, each.shape, each.offset, each.offset + each.size) for each in needed]
            with path.open("rb", buffering=0) as file:
                if unwritten := find_unwritten(file, extents):
                    message = f"{where} is incomplete: in {unwritten[1]}, it has zeros in place of weights."
                    raise refusal("checkpoint-damaged", message, _COPY_AGAIN)
    except EOFError as error:
        message = f"{where} is truncated: {error}."
        raise refusal("checkpoint-damaged", message, f"let its download finish, or {_COPY_AGAIN}") from error
    except ValueError as error:
        raise refusal("checkpoint-damaged", f"{where} can't be read: {error}.", _COPY_AGAIN) from error
    except OSError as error:
        if failure := access_failure(error, source.name):
            raise SpanwiseError(failure) from error
        raise refusal("checkpoint-damaged", f"{where} can't be read. {summary(error)}", _COPY_AGAIN) from error
    return Header((filename,), metadata, {tensor.name: tensor for tensor in tensors})


def _missing(source: Source, absent: list[str], names: tuple[str, ...]) -> SpanwiseError:
    if source.repository and source.repository.is_offline:
        return source.repository.not_cached(listing(absent))
    if source.folder and (source.folder / absent[0]).is_symlink():
        message = f"{absent[0]} in {source.name} is a link whose target is gone, as after copying it out of a cache."
        return refusal("checkpoint-damaged", message, f"{_COPY_AGAIN} (cp -L follows links)")
    if len(absent) == len(names):
        if source.folder:
            return no_such_path(str(source.folder / names[0]))
        return refusal("model-missing", f"{source.name} has no {names[0]}.")
    message = f"{source.name} lacks {listing(absent)}, of the model's {len(names)} parts."
    return refusal("checkpoint-damaged", message, "put all the parts in one folder")


class _Reader:
    """Parses a header from its start, and fetches more of the file as it goes. Raises EOFError and ValueError."""

    def __init__(self, source: Source, filename: str) -> None:
        self._source, self._filename = source, filename
        self._size = source.size(filename) or 0
        self._data, self._at = b"", 0

    def counts(self) -> tuple[int, int]:
        """Check the file's first bytes, and return its numbers of tensors and of keys."""
        magic = self._take(4)
        if self._data.startswith(LFS_POINTER):
            message = f"{self._filename} in {self._source.name} is a Git LFS pointer, not the weights themselves."
            raise refusal("checkpoint-damaged", message, LFS_FIX)
        if magic != b"GGUF":
            raise ValueError(f"it is not a GGUF file, but begins with {self._data[:16]!r}")
        if (version := self._number("I")) not in (2, 3):
            kind = f"of version {version}" if version & 0xFFFF else "for big-endian machines"
            message = f"{self._filename} is a GGUF file {kind}, which isn't read."
            raise refusal("model-unsupported", message, "use another conversion of the model")
        return self._number("Q"), self._number("Q")

    def keys(self, count: int) -> Iterator[str]:
        """Yield the names of keys or tensors. The caller reads what follows each."""
        seen = {""}
        for _ in range(count):
            if (name := self._string()) in seen:
                raise ValueError(f"its header has {name[:100]} twice" if name else "its header has zeros for a name")
            seen.add(name)
            yield name

    def value(self) -> Any:
        kind = GGUFValueType(self._number("I"))
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._number(_FORMATS[kind])
        kind, count = GGUFValueType(self._number("I")), self._number("Q")
        if kind == GGUFValueType.ARRAY:
            raise ValueError("its header has an array of arrays")
        return self._strings(count) if kind == GGUFValueType.STRING else list(self._numbers(_FORMATS[kind], count))

    def tensors(self, count: int, alignment: object) -> list[TensorInfo]:
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")
        entries = [(name, *self._layout(name), self._number("Q")) for name in self.keys(count)]
        start = self._at + -self._at % alignment
        tensors = [TensorInfo(name, shape, kind, self._filename, start + at) for name, shape, kind, at in entries]
        ordered = sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size))
        for before, after in pairwise(ordered):
            if before.offset + before.size > after.offset:
                raise ValueError(f"its tensors {before.name} and {after.name} overlap")
        if ordered and (end := ordered[-1].offset + ordered[-1].size) > self._size:
            raise EOFError(f"it has {self._size:,} bytes of {end:,}")
        return tensors

    def _layout(self, name: str) -> tuple[tuple[int, ...], TensorType]:
        if (dimensions := self._number("I")) > _MOST_DIMENSIONS:
            raise ValueError(f"its tensor {name} has {dimensions} dimensions")
        shape, number = self._numbers("Q", dimensions)[::-1], self._number("I")
        if number not in _TYPES:
            message = f"{name} in {self._filename} has type {number}, which isn't known."
            fix = "use another quantization, such as Q4_K_M: this type is newer, withdrawn, or of a fork of llama.cpp"
            raise refusal("quantization", message, fix)
        kind = _TYPES[number]
        if (shape[-1] if shape else 1) % BLOCK_SIZES[kind][0]:
            raise ValueError(f"the rows of its tensor {name} are not whole blocks of {kind.name}")
        return shape, kind

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, hence the bare loop. Bytes that aren't UTF-8 become surrogates."""
        self._fetch(self._at + 8 * count)
        strings, length_at = [], struct.Struct("<Q").unpack_from
        data, at, end = self._data, self._at, len(self._data)
        for _ in range(count):
            if (start := at + 8) > end:
                end = len(data := self._fetch(start))
            if (at := start + length_at(data, at)[0]) > end:
                end = len(data := self._fetch(at))
            strings.append(data[start:at].decode("utf-8", "surrogateescape"))
        self._at = at
        return strings

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        return self._fetch(self._at)[start : self._at]

    def _fetch(self, stop: int) -> bytes:
        """The file's first bytes, at least up to `stop`. Reading ahead keeps the requests to the Hub few."""
        if stop > len(self._data):
            if stop > _LONGEST_HEADER:
                raise ValueError("a length in its header is beyond reason")
            if stop <= self._size:
                ahead = min(max(8 * stop, _FIRST_READ), stop + _MOST_AHEAD, self._size)
                self._data += self._source.read(self._filename, len(self._data), ahead)
            if stop > len(self._data):
                raise EOFError(f"it ends inside its header, after {format_size(self._size)}")
        return self._data
