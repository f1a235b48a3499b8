"""A linear layer whose matrix stays packed. To other code, such as PEFT's, it is an `nn.Linear` with a weight."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.plain import expand_whole
from spanwise.quantization.layers.matrix import PARTS, PackedMatrix
from spanwise.quantization.layers.weight import LazyWeight

_expansions: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Tensor]] = weakref.WeakKeyDictionary()


class PackedLinear(PackedMatrix, nn.Linear):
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
            output = self._bound(path)(input, bias)
        else:
            output = self.product(input.reshape(-1, self.in_features)).view(*input.shape[:-1], self.out_features)
            output = output if bias is None else output + bias.to(output.dtype)
        device = "cuda" if output.is_cuda else "cpu"
        return output.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else output

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return LazyWeight(self, ((self.out_features, self.in_features), self.dtype, self.packed.codes.device))

    def expansion(self) -> Tensor:
        """The full-size weight. It is the same tensor for as long as anything holds it."""
        values = _expansions[self]() if self in _expansions else None
        if values is None or (values.dtype, values.device) != (self.dtype, self.packed.codes.device):
            with torch.inference_mode(False), torch.no_grad():  # an inference tensor doesn't count its writes
                values = expand_whole(self.packed, self.dtype).detach()
            _expansions[self] = weakref.ref(values)
        return values

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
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
        """Turn it into an ordinary `nn.Linear`."""
        weight = nn.Parameter(self.expansion(), requires_grad=False)
        for name in PARTS:
            delattr(self, name)
        for name in ("packing", "fast_path"):
            vars(self).pop(name, None)
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self.weight = weight  # type: ignore[misc]
