"""An embedding whose table stays packed. Only the rows that are looked up are expanded.

The layer keeps its own class's `forward`, such as Gemma's, which scales the rows. That calls `F.embedding` as ever, so
the guards see the call, and the `weight` answers it.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn

from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.plain import expand_whole
from spanwise.quantization.layers.linear import PackedLayer
from spanwise.quantization.layers.matrix import PackedMatrix
from spanwise.utils.override import Override


class PackedEmbedding(PackedLayer, PackedMatrix):
    """Comes before the embedding's own class among the bases of a new one."""

    @classmethod
    def convert(cls, layer: Any, matrix: Packed) -> "PackedEmbedding":
        """Turn an embedding into a packed one, in place, so that whatever refers to it follows."""
        dtype = layer.weight.dtype
        del layer.weight
        layer.__class__ = _packed_class(layer.__class__)
        layer.hold(matrix, dtype)
        return layer

    def look_up(self, ids: Tensor) -> Tensor:
        matrix = self.packed
        return expand_whole(matrix.take(ids.flatten()), self.dtype).view(*ids.shape, matrix.columns)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class has no name that `pickle` could find."""
        return _empty, (self.full_size_class,), self.__getstate__()


def is_packable_embedding(module: nn.Module) -> bool:
    """With `max_norm`, a lookup writes to the table."""
    return isinstance(module, nn.Embedding) and module.max_norm is None


def keep_ties(model: nn.Module) -> None:
    """`tie_weights()` wants parameters named `weight`, so it does nothing while the tied layers are packed."""
    for part in model.modules():
        if hasattr(part, "tie_weights"):
            _TieUnlessPacked(part, "tie_weights")


class _TieUnlessPacked(Override):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layers = set(self.module.modules())
        ties = [layer.tied for layer in layers if isinstance(layer, PackedLayer) and layer.tied]
        if any(len(layers.intersection(tied)) > 1 for tied in ties):
            return None
        if ties and self.module.get_output_embeddings() is not None:  # a program has replaced one of the two
            ties[0][0].unpack_for_writing()
        return self.__wrapped__(*args, **kwargs)


@cache
def _packed_class(own: type[nn.Module]) -> Any:
    return type(f"Packed{own.__name__}", (PackedEmbedding, own), {"full_size_class": own, "__module__": __name__})


def _empty(own: Any) -> PackedEmbedding:
    return object.__new__(_packed_class(own))
