"""Intel's AutoRound, with integer codes in GPTQ's or AWQ's packing. A layer may have its own width and groups."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from spanwise.findings import refusal
from spanwise.kernels.packed.layout import Packed, Packing
from spanwise.quantization.formats.awq import Awq
from spanwise.quantization.formats.base import (
    Format,
    StoredMatrix,
    StoredModule,
    Tensors,
    Unread,
    first_that_fits,
    spellings,
)
from spanwise.quantization.formats.gptq import Gptq

# The words of a `packing_format`, such as "auto_round:auto_gptq". Those after the first name the kernel it was for.
_GPTQ, _AWQ = {"auto", "gptq", "auto_gptq"}, {"awq", "auto_awq"}
_OTHER_WORDS = {"auto_round", "gptqmodel", "exllamav2", "tritonv2", "gemm"}
_PATTERN = re.compile(r"[*+?^$|(\[\\]")


class AutoRound(Format):
    title = "AutoRound"
    own_leaves = Gptq.own_leaves

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        layout = str(settings.get("packing_format") or settings.get("backend") or "auto").lower()
        self._words = set(layout.split(":"))
        if not self._words <= _GPTQ | _AWQ | _OTHER_WORDS:
            raise Unread(f"the {layout} layout")
        self._readers: dict[tuple[int, int], Format] = {}
        self._usual, extra = self._reader_for(settings), settings.get("extra_config") or {}
        self._by_layer = {name: self._reader_for({**settings, **changes}) for name, changes in extra.items()}
        self._patterns = [name for name in extra if _PATTERN.search(name)]
        self._is_symmetric = all(each.get("sym", True) for each in (settings, *extra.values())) and "sym" in settings
        blocks = settings.get("block_name_to_quantize") or settings.get("to_quant_block_names") or ""
        self._blocks = tuple(_names_in(blocks))

    def matrices_of(self, module: StoredModule) -> Iterator[StoredMatrix]:
        """The config's names are the model's, which the files' may not be. So the shapes decide among the readers."""
        readers = [each for each in (self._by_layer.get(module.path), *self._readers.values()) if each]
        if "qweight" in module.tensors and readers:
            matrix = first_that_fits(lambda reader: next(reader.matrices_of(module)), readers)
            yield replace(matrix, decode=partial(_decode_symmetric, matrix)) if self._is_symmetric else matrix

    def expected(self, layer: str) -> Packing | None:
        names = spellings(layer)
        if (key := self._key_for(names)) is not None:
            reader = self._by_layer[key]
        else:
            reader = self._usual if any(name.startswith(self._blocks) for name in names) else None
        return reader.expected(layer) if reader else None

    def _key_for(self, names: set[str]) -> str | None:
        """A key of `extra_config` is a layer's name, a part of that, or a regular expression."""
        runs = (
            ".".join(words[start : start + length])
            for words in (name.split(".") for name in sorted(names))
            for length in range(len(words), 0, -1)
            for start in range(len(words) - length + 1)
        )
        if found := [run for run in runs if run in self._by_layer]:
            return max(found, key=len)
        for pattern in self._patterns:
            with suppress(re.error):
                if any(re.search(pattern, name) for name in names):
                    return pattern
        return None

    def _reader_for(self, settings: Mapping[str, Any]) -> Format | None:
        """None for a layer that is left in 16 bits."""
        bits, group, kind = settings.get("bits", 4), settings.get("group_size", 128), settings.get("data_type", "int")
        if bits >= 16:
            return None
        if kind not in ("int", "int_sym", "int_asym"):
            raise Unread(f"{kind} codes")
        if (settings.get("act_bits") or 16) < 16:
            raise Unread("quantized activations")
        if (bits, group) not in self._readers:
            # Only in AutoGPTQ's packing is each zero point stored less one.
            layout = "gemm" if self._words & _AWQ else "gptq" if self._words & _GPTQ else "gptq_v2"
            own = {"bits": bits, "group_size": group, "format": layout, "desc_act": False}
            self._readers[bits, group] = (Awq if layout == "gemm" else Gptq)(own)
        return self._readers[bits, group]


def _names_in(blocks: Any) -> Iterator[str]:
    """They are in a string with commas, or in nested lists."""
    if isinstance(blocks, str):
        yield from (name.strip() for name in blocks.split(","))
    else:
        for each in blocks:
            yield from _names_in(each)


def _decode_symmetric(original: StoredMatrix, stored: StoredMatrix, parts: Tensors) -> Packed:
    """Symmetric codes have their zero point in the middle, which shows whether the config names the right packing."""
    matrix: Packed = original.decode(stored, parts)
    if matrix.zeros is not None and (matrix.zeros != matrix.packing.zero).any():
        message = f"the zero points of {stored.name} don't agree with the config's packing_format and sym."
        raise refusal("checkpoint-damaged", message, "use the config.json that was released with these weights")
    return matrix
