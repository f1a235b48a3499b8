"""What a format's reader has to offer. It finds the matrices from the headers alone, and decodes them when loading."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from spanwise.checkpoint.headers import StoredTensor
from spanwise.findings import Finding, SpanwiseError, listing, refusal
from spanwise.kernels.packed.layout import Packed, Packing
from spanwise.utils.dotted_names import join

Tensors = Mapping[str, Tensor]
EXPERTS, ROWS, COLUMNS = -3, -2, -1  # the dimensions of a stack
_Scheme = TypeVar("_Scheme")
_COPY_AGAIN = "copy the weights again, with the config.json that was released with them"


class Unread(Exception):
    """A variant of a format that has no reader here. The message names it, to follow "doesn't read"."""


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix in a checkpoint's files, or a stack of them."""

    name: str  # as an unquantized checkpoint would call it
    shape: tuple[int, ...]
    packing: Packing
    parts: Mapping[str, str]  # the names of its stored tensors, by what `decode` calls them
    decode: Callable[["StoredMatrix", Tensors], Any]  # gives a `Packed`, or a tensor that is still to be quantized
    oriented: bool = True  # as (outputs, inputs), and not just as the unquantized checkpoint has it
    rows: tuple[int, ...] = ()  # if it is only a part of the weight of that name, the outputs that its rows are
    in_halves: bool = False  # experts' gates come before their up projections, even where the model interleaves them
    order: Tensor | None = field(default=None, compare=False)  # each column's input, if the headers alone tell it
    # Where `decode` would read everything: the same for some indices of one dimension, or None if it can't take those.
    # It gets all the checkpoint's tensors.
    crop: Callable[["StoredMatrix", Tensors, int, Tensor], Any] | None = None

    def read(self, tensors: Tensors) -> Any:
        return self.decode(self, {part: tensors[name] for part, name in self.parts.items()})

    def transposed(self) -> "StoredMatrix":
        """For byte codes, whose scales cover blocks."""

        def decode(matrix: StoredMatrix, parts: Tensors) -> Packed:
            return self.decode(self, parts).map(lambda tensor: tensor.mT)._replace(packing=matrix.packing)

        *stack, rows, columns = self.shape
        packing = replace(self.packing, group=self.packing.block_rows, block_rows=self.packing.group or columns)
        return replace(self, shape=(*stack, columns, rows), packing=packing, decode=decode, crop=None)


def by_name(matrices: Iterable[StoredMatrix]) -> dict[str, list[StoredMatrix]]:
    """Each weight's matrix, or its parts."""
    found = defaultdict(list)
    for matrix in matrices:
        found[matrix.name].append(matrix)
    return dict(found)


def whole_shape(parts: Sequence[StoredMatrix]) -> tuple[int, ...]:
    return (*parts[0].shape[:-2], sum(part.shape[-2] for part in parts), parts[0].shape[-1])


@dataclass(frozen=True)
class StoredModule:
    """The headers of the tensors that are stored directly under one module's name."""

    path: str
    tensors: dict[str, StoredTensor]

    def __getitem__(self, leaf: str) -> StoredTensor:
        if leaf not in self.tensors:
            raise refusal("checkpoint-damaged", f"no file has {join(self.path, leaf)}.", _COPY_AGAIN)
        return self.tensors[leaf]

    def require(self, **shapes: tuple[int, ...]) -> None:
        for leaf, shape in shapes.items():
            if self[leaf].shape != shape:
                message = f"{join(self.path, leaf)} is stored as {list(self[leaf].shape)}, where its matrix and the "
                raise refusal("checkpoint-damaged", f"{message}config call for {list(shape)}.", _COPY_AGAIN)

    def require_dtype(self, leaf: str, dtype: torch.dtype) -> None:
        if dtype_of(self[leaf]) != dtype:
            message = f"{join(self.path, leaf)} is stored in {self[leaf].dtype}, where the config calls for {dtype}."
            raise refusal("checkpoint-damaged", message, _COPY_AGAIN)

    def require_factors(self, leaf: str, stack: Sequence[int], rows: int) -> None:
        """A factor for all the matrices, for each one, for each one's gate and up projection, or for each row."""
        count = math.prod(stack)
        if self[leaf].numel not in ((1, count, 2 * count, count * rows) if stack else (1, rows)):
            self.require(**{leaf: (*stack, 1)})

    def names(self, **leaves: str) -> dict[str, str]:
        """The full names of those of these tensors that it has."""
        return {part: join(self.path, leaf) for part, leaf in leaves.items() if leaf in self.tensors}


@dataclass(frozen=True)
class Contents:
    matrices: list[StoredMatrix]
    others: dict[str, StoredTensor]  # which are loaded as they are
    findings: list[Finding]


class Format:
    """Its constructor takes the config's `quantization_config`, and raises `Unread` for other variants."""

    title: str
    own_leaves: frozenset[str]  # one that is left over belongs to a variant that has no reader
    read_settings: frozenset[str] = frozenset()  # of those that describe steps at run time, such as rotations
    separates_gates = True  # a matrix that is named as an expert's gate is known to be that
    # These are for rounding the activations and the KV cache, which stay as they are.
    ignored_leaves = frozenset(
        {"activation_scale", "input_scale", "input_zero_point", "output_scale", "output_zero_point"}
        | {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"}
    )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    def matrices_of(self, module: StoredModule) -> Iterator[StoredMatrix]:
        raise NotImplementedError

    def expected(self, layer: str) -> Packing | None:
        """From the config alone: how a linear layer of a block is packed, if it is."""
        raise NotImplementedError

    def ignores(self, leaf: str, stored: StoredTensor) -> bool:
        return leaf in self.ignored_leaves

    def scan(self, tensors: Mapping[str, StoredTensor]) -> Contents:
        modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, stored in tensors.items():
            path, _, leaf = name.rpartition(".")
            modules[path][leaf] = stored
        contents = Contents([], {}, [])
        for path, leaves in modules.items():
            try:
                matrices = list(self.matrices_of(StoredModule(path, leaves)))
            except SpanwiseError as error:
                contents.findings[:] = contents.findings or error.findings
                continue
            claimed = {name for matrix in matrices for name in matrix.parts.values()}
            rest = [leaf for leaf in leaves if join(path, leaf) not in claimed and not self.ignores(leaf, leaves[leaf])]
            is_linear = any(len(matrix.shape) == 2 for matrix in matrices)
            if strange := [
                join(path, leaf)
                for leaf in rest
                if leaf in self.own_leaves or is_fp8(leaves[leaf]) or (is_linear and leaf != "bias")
            ]:
                raise Unread(f"tensors such as {listing(strange)}")
            contents.matrices.extend(matrices)
            contents.others.update({join(path, leaf): leaves[leaf] for leaf in rest})
        return contents


def first_that_fits(read: Callable[[_Scheme], StoredMatrix], schemes: Iterable[_Scheme]) -> StoredMatrix:
    """The matrix by the first scheme that its tensors' shapes agree with. If there is none, the first one's error."""
    errors = []
    for scheme in schemes:
        try:
            return read(scheme)
        except SpanwiseError as error:
            errors.append(error)
    raise errors[0]


def spellings(layer: str) -> set[str]:
    """The names that settings may have for a layer. Releases of transformers nest a language model differently."""
    inner = re.sub(r"^((language_)?model\.)+", "", layer)
    return {layer, *(f"{outer}.{inner}" for outer in ("model", "model.language_model", "language_model.model"))}


def is_fp8(stored: StoredTensor) -> bool:
    return stored.dtype.startswith(("F8", "float8"))


def dtype_of(stored: StoredTensor) -> torch.dtype | None:
    """safetensors has its own names for dtypes."""
    names = {"I32": "int32", "I8": "int8", "U8": "uint8", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
    return getattr(torch, names.get(stored.dtype, stored.dtype), None)


def float_dtype(scales: StoredTensor) -> torch.dtype:
    dtype = dtype_of(scales)
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise Unread(f"scales in {scales.dtype}")
    return dtype


def blocks(length: int, size: int) -> int:
    """How many groups of `size` cover a length. A size of 0 stands for all of it."""
    return -(-length // (size or length))
