"""GPTQ: `qweight` has words of codes along the inputs, and `qzeros` along the outputs."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from spanwise.kernels.packed.layout import Packed, Packing
from spanwise.quantization.formats.base import (
    COLUMNS,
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
from spanwise.quantization.formats.integers import codes_in, crop_words, integer_packing, sorted_by_group, zeros_in

# The first convention stores each zero point less one. That was subtracted from whole words, borrows included.
_ONES = {4: 0x11111111, 8: 0x01010101}
_crop = partial(crop_words, {"codes": COLUMNS, "zeros": ROWS}, True)


class Gptq(Format):
    title = "GPTQ"
    own_leaves = frozenset({"qweight", "qzeros", "scales", "g_idx"})

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        layout = "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format")
        self._layout = str(layout or settings.get("format") or "gptq").lower()
        if self._layout not in ("gptq", "gptq_v2"):
            raise Unread(f"the {self._layout} layout")
        for each in (settings, *(settings.get("dynamic") or {}).values()):
            if (bits := (each or {}).get("bits", 4)) not in _ONES:
                raise Unread(f"{bits}-bit codes")
        self._dynamic = [
            (re.compile(re.sub("^[+-]:", "", pattern)), None if pattern.startswith("-:") else {**settings, **changes})
            for pattern, changes in (settings.get("dynamic") or {}).items()
        ]
        if settings.get("adapter") or settings.get("rotation"):
            raise Unread("a built-in adapter or rotation")

    def matrices_of(self, module: StoredModule) -> Iterator[StoredMatrix]:
        if "qweight" not in module.tensors:
            return
        if dtype_of(module["qweight"]) != torch.int32 or len(module["qweight"].shape) != 2:
            raise Unread(f"codes as {module['qweight'].dtype} {list(module['qweight'].shape)}")
        settings, (words, rows) = self._settings_for(module.path) or self.settings, module["qweight"].shape
        bits = 8 if module["qzeros"].shape[-1] * 4 == rows else 4
        columns, group = words * 32 // bits, max(settings.get("group_size", 128), 0)
        groups = blocks(columns, group)
        module.require(scales=(groups, rows), qzeros=(groups, blocks(rows, 32 // bits)))
        if has_groups := "g_idx" in module.tensors or (groups > 1 and bool(settings.get("desc_act"))):
            module.require(g_idx=(columns,))
        reordered = has_groups and groups > 1 and bool(settings.get("desc_act", True))
        packing = integer_packing(bits, group, float_dtype(module["scales"]), True, reordered)
        parts = module.names(codes="qweight", zeros="qzeros", scales="scales", groups="g_idx")
        decode = partial(_decode, _ONES[bits] if self._layout == "gptq" else 0)
        yield StoredMatrix(f"{module.path}.weight", (rows, columns), packing, parts, decode, crop=_crop)

    def expected(self, layer: str) -> Packing | None:
        settings = self._settings_for(layer)
        listed = [name for names in self.settings.get("modules_in_block_to_quantize") or () for name in names]
        if settings is None or (listed and not layer.endswith(tuple(listed))):
            return None
        group = max(settings.get("group_size", 128), 0)
        return integer_packing(settings.get("bits", 4), group, torch.float16, True, bool(settings.get("desc_act")))

    def _settings_for(self, layer: str) -> Mapping[str, Any] | None:
        """None for a layer that `dynamic` leaves out."""
        return next((settings for pattern, settings in self._dynamic if pattern.match(layer)), self.settings)


def _decode(ones: int, stored: StoredMatrix, parts: Tensors) -> Packed:
    bits = stored.packing.bits
    zeros = zeros_in(parts["zeros"] + ones, bits)[:, : stored.shape[0]]
    matrix = Packed(stored.packing, codes_in(parts["codes"].T, bits), parts["scales"].T, zeros.T)
    return sorted_by_group(stored, matrix, parts.get("groups"))
