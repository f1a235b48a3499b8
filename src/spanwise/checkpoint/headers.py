"""What a checkpoint's weight files hold, read from their headers and a few samples."""

import json
import math
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from spanwise.checkpoint.hub import access_failure
from spanwise.checkpoint.source import LFS_FIX, LFS_POINTER, Source
from spanwise.checkpoint.zeros import Extent, find_damaged_member, find_unwritten
from spanwise.findings import Finding, SpanwiseError, listing, refusal, summary
from spanwise.utils.units import format_size

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_COPY_AGAIN = "copy or download that file again"


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: str
    size: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Headers:
    files: tuple[str, ...] = ()
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # empty unless every file could be read
    findings: tuple[Finding, ...] = ()
    file_of: dict[str, str] = field(default_factory=dict)  # each tensor's file
    optional_files: tuple[str, ...] = ()  # further shards of the index, which hold nothing that the model needs


class _Unwritten(Exception):
    pass


def model_files(config: Any, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """The names under which `from_pretrained` looks for the weights, with these arguments."""
    if named := getattr(config, "transformers_weights", None):
        return (named.removesuffix(".index.json"),)
    return MODEL_FILES[1:] if arguments.get("use_safetensors") is False else MODEL_FILES


def read_headers(
    source: Source,
    choices: tuple[str, ...] = MODEL_FILES,
    variant: str | None = None,
    is_optional: Callable[[str], bool] = lambda name: False,
) -> Headers:
    """`is_optional` tells the tensors that the model runs without. They may be zeros, or their shards absent."""
    try:
        files, optional_files = _weight_files(source, choices, variant, is_optional)
    except SpanwiseError as error:
        return Headers(("index",), findings=tuple(error.findings))
    if source.folder and (absent := [name for name in files if source.file(name) is None]):
        dangling = (source.folder / absent[0]).is_symlink()
        why = " It is a link whose target is gone, as after copying a folder out of the Hub's cache." * dangling
        message = f"{source.name} lacks {listing(absent)}, of its {len(files)} weight files.{why}"
        return Headers(
            files, findings=(Finding("checkpoint-damaged", message, _COPY_AGAIN + " (cp -L follows links)" * dangling),)
        )

    def read(filename: str) -> dict[str, StoredTensor] | Finding:
        try:
            return _read(source, filename, is_optional)
        except SpanwiseError as error:
            return error.findings[0]

    with ThreadPoolExecutor(1 if source.folder else 8) as threads:
        results = list(threads.map(read, files))
    if findings := tuple(result for result in results if isinstance(result, Finding)):
        return Headers(files, findings=findings, optional_files=optional_files)
    contents = {file: result for file, result in zip(files, results, strict=True) if isinstance(result, dict)}
    file_of = {name: file for file, tensors in contents.items() for name in tensors}
    tensors = {name: contents[file][name] for name, file in file_of.items()}
    return Headers(files, tensors, file_of=file_of, optional_files=optional_files)


def _weight_files(
    source: Source, choices: tuple[str, ...], variant: str | None, is_optional: Callable[[str], bool]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The files that transformers would choose: those that the model needs, and those with only optional tensors."""

    def named(filename: str) -> str:
        stem, _, extension = filename.rpartition(".")
        return f"{stem}.{variant}.{extension}" if variant else filename

    for choice in choices:
        if named(choice) in source.filenames:
            return (named(choice),), ()
        index = named(f"{choice}.index.json")
        if index in source.filenames:
            shards = (source.json(index) or {}).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise refusal("checkpoint-damaged", f"{index} in {source.name} lists no weights.", _COPY_AGAIN)
            listed = set(map(str, shards.values()))
            needed = {str(file) for name, file in shards.items() if not is_optional(name)} or listed
            return tuple(sorted(needed)), tuple(sorted(listed - needed))
    if shards_found := sorted(
        name for name in source.filenames if "-of-" in name and name.endswith((".safetensors", ".bin"))
    ):
        message = f"{source.name} has {listing(shards_found)}, but not the index.json that lists them."
        raise refusal("checkpoint-damaged", message, _COPY_AGAIN)
    return (), ()


def _read(source: Source, filename: str, is_optional: Callable[[str], bool]) -> dict[str, StoredTensor]:
    path = source.file(filename, download=False)
    if path is None:
        return _read_from_hub(source, filename)
    where = f"{filename} in {source.name}"
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            raise refusal("checkpoint-damaged", f"{where} is a Git LFS pointer, not the weights themselves.", LFS_FIX)
        return _read_safetensors(path, is_optional) if filename.endswith(".safetensors") else _read_pickled(path, start)
    except SpanwiseError:
        raise
    except _Unwritten as error:
        message = f"{where} is incomplete, as an interrupted download leaves it: {error}."
        raise refusal("checkpoint-damaged", message, _COPY_AGAIN) from error
    except EOFError as error:
        raise refusal("checkpoint-damaged", f"{where} is truncated: {error}.", _COPY_AGAIN) from error
    except Exception as error:  # a damaged file can fail in any way
        if failure := access_failure(error, source.name):
            raise SpanwiseError(failure) from error
        raise refusal("checkpoint-damaged", f"{where} can't be read. {summary(error)}", _COPY_AGAIN) from error


def _read_safetensors(path: Path, is_optional: Callable[[str], bool]) -> dict[str, StoredTensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if size > 8 and file.read(1) != b"{":
            raise ValueError("it is not a safetensors file")
        if size <= 8 or 8 + length > size:
            raise EOFError(f"it ends inside its header, after {format_size(size)}")
        file.seek(8)
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    expected = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if size < expected:
        raise EOFError(f"it has {size:,} bytes of {expected:,}")
    if size > expected:
        raise ValueError(f"it has {size - expected:,} bytes more than its header says")
    extents = [
        Extent(name, entry["shape"], *(8 + length + at for at in entry["data_offsets"]))
        for name, entry in header.items()
        if not is_optional(name)
    ]
    with path.open("rb", buffering=0) as data:
        if unwritten := find_unwritten(data, extents):
            raise _Unwritten(
                f"from byte {unwritten[0]:,} of {size:,}, in {unwritten[1]}, it has zeros in place of weights"
            )
    return {name: _stored(entry["shape"], entry["dtype"], entry["data_offsets"]) for name, entry in header.items()}


def _read_pickled(path: Path, start: bytes) -> dict[str, StoredTensor]:
    if start.startswith(b"\x80"):
        raise _unchecked(path.name, "it is in PyTorch's old format, which has no header")
    if not zipfile.is_zipfile(path):
        raise EOFError(f"it ends after {format_size(path.stat().st_size)}, without its table of contents")
    if member := find_damaged_member(path):
        raise _Unwritten(f"{member} has zeros in place of weights, and fails its checksum")
    return describe(torch.load(path, map_location="meta", weights_only=True))


def describe(tensors: Mapping[str, object]) -> dict[str, StoredTensor]:
    return {
        name: StoredTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.nbytes)
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor)
    }


def _read_from_hub(source: Source, filename: str) -> dict[str, StoredTensor]:
    parse = huggingface_hub.parse_safetensors_file_metadata  # asks for the header's bytes only
    header = source.ask_hub(parse, source.in_repository(filename)) if filename.endswith(".safetensors") else None
    if header is None:
        raise _unchecked(f"the weights of {source.name}", "their headers can't be had without downloading them")
    return {name: _stored(info.shape, info.dtype, info.data_offsets) for name, info in header.tensors.items()}


def _stored(shape: list[int], dtype: str, offsets: tuple[int, int]) -> StoredTensor:
    return StoredTensor(tuple(shape), _FLOATS.get(dtype, dtype), offsets[1] - offsets[0])


def _unchecked(what: str, why: str) -> SpanwiseError:
    return SpanwiseError(Finding("estimate", f"{what} could not be checked: {why}.", severity="note"))
