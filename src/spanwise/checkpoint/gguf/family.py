"""How a family of models is described: the way back from what llama.cpp's converter wrote to the original."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, dequantize

from spanwise.checkpoint.gguf.header import Header, read_tensor
from spanwise.checkpoint.gguf.weight import Weight
from spanwise.checkpoint.source import Source

Fields = dict[str, Any]  # of a config.json, as transformers 5 spells them
Weights = dict[str, Weight]
Step = Callable[[Weights, Fields], None]  # changes the weights, which still have the file's names

_REQUIRED: Any = object()
# A key that nothing takes is harmless only with the value that leaves its feature off, which for most is 0.
_OFF_AT_ONE = re.compile(
    r"attention\.causal|expert_group\w*_count|(expert_weights|logit|\w+ing|residual)_scale|.*_factor"
)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Keys:
    """The metadata of a file's architecture, without that prefix. It records what is taken, to refuse the rest."""

    def __init__(self, source: Source, header: Header, prefix: str) -> None:
        self.header, self._source, self._prefix = header, source, f"{prefix}."
        self._taken: set[str] = set()
        self.taken_tensors: set[str] = set()

    def peek(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.get(self._prefix + key, default)

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.peek(key, default)) is _REQUIRED:
            raise ValueError(f"it has no {self._prefix}{key}")
        self._taken.add(self._prefix + key)
        return value

    def fields(self, **keys: str) -> Fields:
        """Take a required key for each of these fields."""
        return {field: self.take(key) for field, key in keys.items()}

    def expect(self, key: str, value: Any) -> None:
        """Take a key only if it repeats what the model's code does anyway."""
        if self.peek(key, value) == value:
            self.take(key, None)

    def has(self, pattern: str) -> bool:
        """Whether the file has a tensor whose whole name matches."""
        return any(map(re.compile(pattern).fullmatch, self.header.tensors))

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.header.tensors:
            raise ValueError(f"it has no {tensor}")
        return self.header.tensors[tensor].shape

    def values(self, tensor: str) -> list[float]:
        """Of a small tensor that holds settings, if there is one. Add it to `taken_tensors` once they are applied."""
        info = self.header.tensors.get(tensor)
        if info is None or len(info.shape) != 1 or not 0 < info.numel <= 2**16:
            return []
        data = np.frombuffer(read_tensor(self._source, info), np.uint8)
        return dequantize(data, GGMLQuantizationType(info.type)).tolist()

    @property
    def layers(self) -> int:
        """Without the last blocks, which are for multi-token prediction."""
        if not 0 < (count := self.take("block_count")) <= len(self.header.tensors):
            raise ValueError(f"its block_count is {count}")
        return int(count - self.take("nextn_predict_layers", 0))

    def unread(self) -> Iterator[str]:
        for name, value in self.header.metadata.items():
            key = name.removeprefix(self._prefix)
            if key != name and name not in self._taken and value != bool(_OFF_AT_ONE.fullmatch(key)):
                yield name


@dataclass(frozen=True)
class Family:
    config: Callable[[Keys], Fields]  # with the `model_type`
    # The file's names and the original's, with {} for each number. A name without ".weight" stands for the bias too.
    names: Mapping[str, str]
    steps: Sequence[Step] = ()
    predictor_layers: str | None = None  # where the original has its MTP layers, unless they follow the model's own

    def original_name(self, name: str) -> str | None:
        numbers, pattern = _NUMBER.findall(name), _NUMBER.sub("{}", name)
        module, _, leaf = pattern.rpartition(".")
        if pattern in self.names:
            return self.names[pattern].format(*numbers)
        if module in self.names and leaf in ("weight", "bias"):
            return f"{self.names[module].format(*numbers)}.{leaf}"
        return None

    def predictor_name(self, name: str, first_block: int) -> str:
        """The original's name for a tensor of the blocks for multi-token prediction, or else the file's."""
        original = self.original_name(name) or name
        if self.predictor_layers and (layer := re.match(r"model\.layers\.(\d+)", original)):
            return f"{self.predictor_layers}.{int(layer[1]) - first_block}{original[layer.end() :]}"
        return original


def each(pattern: str, change: Callable[[Weight, Fields], Weight]) -> Step:
    """The step that changes every weight in whose name `pattern` is found."""

    def step(weights: Weights, fields: Fields) -> None:
        weights.update({name: change(weight, fields) for name, weight in weights.items() if re.search(pattern, name)})

    return step


def in_blocks(path: str, block: str = "blk", **names: str) -> dict[str, str]:
    """The names of a block's tensors, for a model whose blocks are at `path`."""
    return {f"{block}.{{}}.{name}": f"{path}.{{}}.{original}" for name, original in names.items()}
