"""A GGUF file, presented as the checkpoint that it was converted from: a config's fields, and named weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from spanwise.checkpoint.gguf.contents import Contents
from spanwise.checkpoint.gguf.families import FAMILIES, WITH_EXPERTS
from spanwise.checkpoint.gguf.family import Family, Fields, Keys, Weights
from spanwise.checkpoint.gguf.generation import check_sampling, generation_settings
from spanwise.checkpoint.gguf.header import BLOCK_SIZES, Header, TensorInfo, block_of, read_header
from spanwise.checkpoint.gguf.weight import DTYPES, Region, Weight, of_one_layer
from spanwise.checkpoint.headers import Headers, StoredTensor
from spanwise.checkpoint.source import Source
from spanwise.config import LoadOptions
from spanwise.findings import Finding, SpanwiseError, listing, refusal, summary
from spanwise.utils.indexing import take

ORDER = "_order"  # ends the name of the tensor that has a quantized matrix's `Weight.order`
OTHER_RELEASE = "use the model's safetensors release, or llama.cpp"
# What keys and tensors raise that don't fit together.
MISFITS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# What else llama.cpp computes with. Keys of any other prefix describe the file, its making or its tokenizer.
_FEATURES = ("adapter.", "diffusion.", "lilicorr.", "prism.", "xielu.")
_ROUNDING_SCALES = (".input_scale", ".k_scale", ".v_scale")  # for activations and the KV cache, which stay as they are


@dataclass(frozen=True)
class Projector:
    """The file with a model's vision tower, which may come from another place."""

    source: Source
    files: tuple[str, ...]
    processor: Callable[[Any], Any]  # makes the model's processor of its tokenizer


@dataclass(frozen=True, eq=False)
class GgufModel:
    header: Header
    files: tuple[str, ...]
    fields: Fields
    weights: Weights  # by the original's names
    stored_names: Mapping[str, str]  # the file's name for each of those
    unread: tuple[str, ...]  # keys and tensors
    projector: Projector | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def name(self) -> str:
        return self.files[0]

    @cached_property
    def generation(self) -> dict[str, Any]:
        """What it has in place of generation_config.json."""
        return generation_settings(self.header.metadata, self.name)

    @cached_property
    def types(self) -> list[str]:
        """Of its matrices, with the commonest first."""
        counts: Counter[str] = Counter()
        for weight in self.weights.values():
            for part in [part for part, _ in weight.parts] or [weight]:
                counts[part.type.name] += math.prod(part.shape)
        return [name for name, _ in counts.most_common()]

    @cached_property
    def is_quantized(self) -> bool:
        return any(weight.is_quantized for weight in self.weights.values())

    @property
    def dtype(self) -> str:
        """A quantized file doesn't say what the model was trained in. Nearly all are in bfloat16."""
        floats = {"F32": "float32", "F16": "float16"}
        return "bfloat16" if self.is_quantized else floats.get(self.types[0], "bfloat16")

    @cached_property
    def headers(self) -> Headers:
        """A quantized matrix has its type's name for a dtype."""
        tensors = {name: _stored(weight) for name, weight in self.weights.items()}
        orders = {name: weight.order for name, weight in self.weights.items() if weight.order is not None}
        tensors |= {name + ORDER: StoredTensor((len(order),), "int64", order.nbytes) for name, order in orders.items()}
        return Headers(self.files, tensors)

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """Those of `headers`. Each is read when it is looked up."""
        return _Tensors(self.weights, list(self.headers.tensors))

    def check(self, options: LoadOptions) -> Iterator[Finding]:
        yield from self.findings
        if unread := [name for name in self.unread if options.pools or not name.endswith(".pooling_type")]:
            message = f"{self.name} has keys or tensors that can change answers, and aren't read: {listing(unread, 6)}."
            yield options.unread(message, OTHER_RELEASE)
        yield from check_sampling(self.header.metadata, self.name, options)


def read_gguf(source: Source, filename: str) -> GgufModel:
    header = read_header(source, filename)
    keys = Keys(source, header, header.architecture)
    family = _family(keys)
    try:
        fields = family.config(keys)
        last = range(keys.layers, keys.take("block_count"))  # an MTP head's
        own = (
            each for name, each in header.tensors.items() if not (name in keys.taken_tensors or block_of(name) in last)
        )
        weights = _as_original(source, own, family, fields)
    except MISFITS as error:
        message = f"the keys and tensors of {filename} don't make a {header.architecture} model. {summary(error)}"
        raise refusal("checkpoint-damaged", message, f"download it again, or {OTHER_RELEASE}") from error
    stored_names = {original: name for name in weights if (original := family.original_name(name))}
    named = set(stored_names.values())
    foreign = (key for key in header.metadata if key.startswith(_FEATURES))
    return GgufModel(
        header,
        header.files,
        fields,
        {original: weights[name] for original, name in stored_names.items()},
        stored_names,
        unread=(*keys.unread(), *foreign, *(name for name in weights if name not in named)),
    )


def read_predictors(source: Source, model: GgufModel) -> GgufModel | None:
    """The model's MTP head as a model of its own: the block after its last, in its file or in one beside it.

    llama.cpp's converter writes such a file with `--mtp`. None if there is no head, or none that can be read.
    """
    keys = Keys(source, model.header, model.header.architecture)
    family, block = _family(keys), keys.layers

    def tensors_in(header: Header) -> list[TensorInfo]:
        is_alike = header.architecture == model.header.architecture
        return [each for name, each in header.tensors.items() if is_alike and name.startswith(f"blk.{block}.")]

    with suppress(SpanwiseError, *MISFITS):
        header = model.header
        if not tensors_in(header) and (side_file := Contents(source).mtp_head_of(model.name)):
            header = read_header(source, side_file)
        if tensors := tensors_in(header):
            weights = _as_original(source, tensors, family, dict(model.fields.get("text_config", model.fields)))
            names = {family.predictor_name(name, block): name for name in weights}
            originals = {original: weights[name] for original, name in names.items()}
            return replace(model, header=header, files=header.files, weights=originals, stored_names=names)
    return None


def _as_original(source: Source, tensors: Iterable[TensorInfo], family: Family, fields: Fields) -> Weights:
    """Undo the converter. The weights still have the file's names."""
    weights = {each.name: Weight.stored(source, each) for each in tensors}
    _attach_scales(weights, family)
    _pack_experts_together(weights)
    for step in family.steps:
        step(weights, fields)
    return weights


def _family(keys: Keys) -> Family:
    header = keys.header
    if keys.peek("expert_count") and header.architecture in WITH_EXPERTS:
        return WITH_EXPERTS[header.architecture]
    if header.architecture not in FAMILIES:
        message = f"{header.files[0]} has the architecture {header.architecture!r}, which isn't read from GGUF files."
        raise refusal("model-unsupported", message, OTHER_RELEASE)
    return FAMILIES[header.architecture]


def _attach_scales(weights: Weights, family: Family) -> None:
    """An NVFP4 matrix has its last scale in a tensor of its own, unless the model has a weight that serves as that."""
    for name in list(weights):
        matrix = weights.get(owner := name.removesuffix(".scale") + ".weight")
        if name.endswith(_ROUNDING_SCALES):
            del weights[name]
        elif matrix and matrix.type.name == "NVFP4" and name.endswith(".scale") and not family.original_name(name):
            weights[owner] = matrix.scaled_by(weights.pop(name))


def _pack_experts_together(weights: Weights) -> None:
    """A block's stacks are one layer, though a file may leave some of them unquantized."""
    by_block = defaultdict(list)
    for name in weights:
        if name.endswith("_exps.weight"):
            by_block[block_of(name)].append(name)
    for names in by_block.values():
        weights.update(zip(names, of_one_layer(*(weights[name] for name in names)), strict=True))


def _stored(weight: Weight) -> StoredTensor:
    elements, size = BLOCK_SIZES[weight.type]
    dtype = weight.type.name if weight.is_quantized else str(DTYPES[weight.type]).removeprefix("torch.")
    parts = sum(_stored(part).size for part, _ in weight.parts)
    return StoredTensor(weight.shape, dtype, parts or math.prod(weight.shape) // elements * size)


def read_slice(tensors: Mapping[str, Tensor], name: str, dim: int, index: Tensor) -> Tensor:
    """Some of a stored tensor, whose rest isn't read. `dim` counts from the end. Other files' tensors are mapped."""
    if isinstance(tensors, _Tensors):
        return tensors.weights[name].read(None, Region(dim, index))
    return take(tensors[name], dim, index)


class _Tensors(Mapping[str, Tensor]):
    def __init__(self, weights: Weights, names: list[str]) -> None:
        self.weights, self._names = weights, names

    def __getitem__(self, name: str) -> Any:
        return self.weights[name].read(None) if name in self.weights else self.weights[name.removesuffix(ORDER)].order

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
