"""Linear layers whose matrix stays packed. To other code, such as PEFT's, each is an `nn.Linear` with a weight."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.kernels.packed.layout import Packed
from spanwise.quantization.layers.matrix import PARTS, PackedMatrix
from spanwise.quantization.layers.weight import LazyWeight

_expansions: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Tensor]] = weakref.WeakKeyDictionary()


class PackedLayer(nn.Module):
    """A layer whose `weight` is expanded when it is read, and which becomes an ordinary one when that is written to."""

    full_size_class: type[nn.Module] = nn.Linear
    tied: Sequence["PackedLayer"] = ()  # all the layers that share its matrix, itself too, if there are others

    @property
    def weight(self) -> Tensor:
        parts = [holder.packed for holder in self.holders]
        shape = sum(part.rows for part in parts), parts[0].columns
        return LazyWeight(self, (shape, self.holders[0].dtype, parts[0].codes.device))

    @property
    def holders(self) -> Sequence[PackedMatrix]:
        assert isinstance(self, PackedMatrix)
        return [self]

    def expansion(self) -> Tensor:
        """The full-size weight. It is the same tensor for as long as anything holds it."""
        owner, first = self.tied[0] if self.tied else self, self.holders[0]
        values = _expansions[owner]() if owner in _expansions else None
        if values is None or (values.dtype, values.device) != (first.dtype, first.packed.codes.device):
            with torch.inference_mode(False), torch.no_grad():  # an inference tensor doesn't count its writes
                values = self.expanded(first.packed.codes.device).detach()
            _expansions[owner] = weakref.ref(values)
        return values

    def expanded(self, device: torch.device) -> Tensor:
        """A new full-size weight, made on that device."""
        (holder,) = self.holders
        return holder.expand_on(device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if isinstance(value, LazyWeight) and value.layer in self.tied:
                return
            self.unpack_for_writing()
        nn.Module.__setattr__(self, name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self.unpack_for_writing()
            self._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        else:
            _expansions.pop(self, None)
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            self.unpack_for_writing()
        return nn.Module.requires_grad_(self, requires_grad)

    def unpack_for_writing(self) -> None:
        message = "a quantized layer's weight is being changed, so that layer is expanded to full size."
        warnings.warn(message, stacklevel=2)
        self.unpack()

    def unpack(self) -> None:
        """Turn it into an ordinary layer, and also those that it is tied to."""
        weight = nn.Parameter(self.expansion(), requires_grad=False)
        layer: Any
        for layer in self.tied or [self]:
            for name in (*PARTS, "packing", "fast_path", "tied", "parts", "places"):
                for attributes in (vars(layer), layer._parameters, layer._modules):
                    attributes.pop(name, None)
            layer.__class__ = layer.full_size_class
            layer.weight = weight


class PackedLinear(PackedLayer, PackedMatrix, nn.Linear):  # type: ignore[override]
    @classmethod
    def convert(cls, layer: Any, matrix: Packed) -> "PackedLinear":
        """Turn a linear layer into a packed one, in place, so that whatever refers to it follows."""
        dtype = layer.weight.dtype
        del layer.weight
        layer.__class__, layer.in_features, layer.out_features = cls, matrix.columns, matrix.rows
        layer.hold(matrix, dtype)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        bias, path = self._held["bias"], self.path_for(input)
        trains = torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))
        if path and not trains:
            return _as_under_autocast(self._bound(path)(input, bias))
        output = self.product(input.reshape(-1, self.in_features)).view(*input.shape[:-1], self.out_features)
        return _as_under_autocast(output if bias is None else output + bias.to(output.dtype))


class JoinedLinear(PackedLayer, nn.Linear):  # type: ignore[override]
    """For rows that differ in their packing, as when a GGUF file has a layer's queries, keys and values apart."""

    parts: Any
    places: Tensor | None  # of each output among the results of all the parts, unless they are in order

    @classmethod
    def convert(cls, layer: Any, matrices: Sequence[Packed], rows: Sequence[int]) -> list[PackedMatrix]:
        """In place. `rows` has the layer's output for each row of one matrix after another."""
        dtype, holders = layer.weight.dtype, [PackedMatrix() for _ in matrices]
        for holder, matrix in zip(holders, matrices, strict=True):
            holder.hold(matrix, dtype)
        del layer.weight
        layer.__class__, layer.in_features, layer.out_features = cls, matrices[0].columns, len(rows)
        places = torch.tensor(rows, device="cpu").argsort().to(matrices[0].codes.device, torch.int32)
        is_in_order = list(rows) == sorted(rows)
        layer.register_parameter("places", None if is_in_order else nn.Parameter(places, requires_grad=False))
        layer.parts = nn.ModuleList(holders)
        return holders

    @property
    def holders(self) -> Sequence[PackedMatrix]:
        return self.parts

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        output = self._joined([part.product(rows) for part in self.parts], 1).view(*input.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def expanded(self, device: torch.device) -> Tensor:
        return self._joined([part.expand_on(device) for part in self.parts], 0)

    def _joined(self, parts: list[Tensor], dim: int) -> Tensor:
        joined = torch.cat(parts, dim)
        return joined if self.places is None else joined.index_select(dim, self.places.to(joined.device))


def _as_under_autocast(output: Tensor) -> Tensor:
    """In the dtype that `F.linear` would give."""
    device = "cuda" if output.is_cuda else "cpu"
    return output.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else output
