"""How many bytes of weights each part of a model has."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from spanwise.kernels.packed.cpu import table_size
from spanwise.planning.blocks import Block, named_tensors, place_of
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.utils.torch_internals import allocation_size


@dataclass(frozen=True)
class WeightSizes:
    by_name: Mapping[str, int]  # a tied weight is there once, under the name whose place it takes
    blocks: tuple[int, ...]
    non_block_names: tuple[str, ...]

    @classmethod
    def of(cls, by_name: Mapping[str, int], blocks: Sequence[Block]) -> "WeightSizes":
        indices = {block.name: index for index, block in enumerate(blocks)}
        sizes: Counter[object] = Counter()
        for name, size in by_name.items():
            sizes[place_of(name, indices)] += size
        outside = tuple(name for name, size in by_name.items() if size and place_of(name, indices) is None)
        return cls(by_name, tuple(sizes[index] for index in range(len(blocks))), outside)

    @property
    def total(self) -> int:
        return sum(self.by_name.values())

    def under(self, name: str) -> int:
        """The bytes of a tensor, or of a module's."""
        return sum(size for each, size in self.by_name.items() if each == name or each.startswith(f"{name}."))

    @property
    def non_block(self) -> int:
        return self.total - sum(self.blocks)


def tensor_sizes(model: nn.Module) -> dict[str, int]:
    """The bytes of each tensor once it is loaded. transformers keeps some modules in float32 whatever the dtype."""
    always = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    kept = {torch.bfloat16: always, torch.float16: [*always, *(getattr(model, "_keep_in_fp32_modules", None) or ())]}
    first_names: dict[torch.Tensor, str] = {}
    for name, tensor in named_tensors(model):
        first_names.setdefault(tensor, name)
    return {
        name: allocation_size(tensor.nbytes * (2 if any(part in name for part in kept.get(tensor.dtype, ())) else 1))
        for tensor, name in first_names.items()
    }


def table_sizes(model: nn.Module) -> dict[str, int]:
    """What packed matrices take beside their tensors on the CPU, for its kernel."""
    holders = ((name, module) for name, module in model.named_modules() if isinstance(module, PackedMatrix))
    return {f"{name}.table": table_size(holder.packed) for name, holder in holders}
