"""AWQ in its GEMM layout: both codes and zero points are in words along the outputs, the even outputs first."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spanwise.kernels.packed.layout import Packed, Packing, join_nibbles
from spanwise.quantization.formats.base import (
    ROWS,
    Format,
    StoredMatrix,
    StoredModule,
    Tensors,
    Unread,
    blocks,
    dtype_of,
    float_dtype,
)
from spanwise.quantization.formats.integers import crop_words, integer_packing, zeros_in

_crop = partial(crop_words, {"codes": ROWS, "zeros": ROWS}, True)


class Awq(Format):
    title = "AWQ"
    own_leaves = frozenset({"qweight", "qzeros", "scales"})

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if layout != "gemm" or "llm" in str(settings.get("backend")).lower():
            raise Unread(f"the {settings['backend'] if layout == 'gemm' else layout} layout")
        if settings.get("bits", 4) != 4:
            raise Unread(f"{settings['bits']}-bit codes")
        self._group = max(settings.get("group_size", 128), 0)

    def matrices_of(self, module: StoredModule) -> Iterator[StoredMatrix]:
        if "qweight" not in module.tensors:
            return
        if dtype_of(module["qweight"]) != torch.int32 or len(module["qweight"].shape) != 2:
            raise Unread(f"codes as {module['qweight'].dtype} {list(module['qweight'].shape)}")
        columns, words = module["qweight"].shape
        groups = blocks(columns, self._group)
        module.require(scales=(groups, 8 * words), qzeros=(groups, words))
        packing = integer_packing(4, self._group, float_dtype(module["scales"]), zeros=True)
        parts = module.names(codes="qweight", zeros="qzeros", scales="scales")
        yield StoredMatrix(f"{module.path}.weight", (8 * words, columns), packing, parts, _decode, crop=_crop)

    def expected(self, layer: str) -> Packing | None:
        is_skipped = any(name in layer for name in self.settings.get("modules_to_not_convert") or ())
        return None if is_skipped else integer_packing(4, self._group, torch.float16, zeros=True)


def _decode(stored: StoredMatrix, parts: Tensors) -> Packed:
    codes = join_nibbles(_by_output(parts["codes"]).view(torch.uint8))
    return Packed(stored.packing, codes, parts["scales"].T, _by_output(parts["zeros"]))


def _by_output(words: Tensor) -> Tensor:
    return zeros_in(words, 4).unflatten(-1, (-1, 2, 4)).mT.flatten(-3).T
