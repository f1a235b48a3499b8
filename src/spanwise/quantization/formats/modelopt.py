"""NVIDIA's ModelOpt: the codes in place of each `weight`, with a `weight_scale`, and for NVFP4 a `weight_scale_2`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from spanwise.kernels.packed.layout import Code, Packed, Packing
from spanwise.quantization.formats.base import (
    Format,
    StoredMatrix,
    StoredModule,
    Tensors,
    Unread,
    blocks,
    dtype_of,
    first_that_fits,
    spellings,
)
from spanwise.quantization.formats.fp8 import Fp8, byte_packing, decode_bytes
from spanwise.quantization.formats.mxfp4 import MXFP4
from spanwise.quantization.formats.nvfp4 import NVFP4, nvfp4_matrix
from spanwise.utils.dotted_names import join, parents_of

SETTINGS_FILE = "hf_quant_config.json"
_FP8, _INT8 = Packing("fp8", 0, torch.float32), Packing("int8", 0, torch.float32)
_FP8_BLOCKS = Packing("fp8", 128, torch.float32, 128)
# By `quant_algo`. Those of one packing differ only in how they round activations.
_PACKINGS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), _FP8),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), _FP8_BLOCKS),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
    "MXFP8": Packing("fp8", 32, torch.float32),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), _INT8),  # a `pre_quant_scale` is refused where it is stored
}
_CODES: dict[torch.dtype | None, Code] = {torch.float8_e4m3fn: "fp8", torch.uint8: "fp4", torch.int8: "int8"}


def modelopt_settings(in_config: Mapping[str, Any], in_file: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a ModelOpt checkpoint as one flat dict, and none for any other.

    They are in config.json's `quantization_config`, in hf_quant_config.json, or in both. The former may also be left
    over from the FP8 model that was quantized further.
    """
    method = str(in_config.get("quant_method") or "").lower()
    settings = {name: value for each in (in_config, in_file) for name, value in _flat(each).items() if value}
    is_claimed = method in ("", "fp8") and "quant_algo" in settings
    return settings | {"quant_method": "modelopt"} if is_claimed or method.startswith("modelopt") else {}


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    inner = settings.get("quantization")
    return {**settings, **inner, "quantization": None} if isinstance(inner, dict) else dict(settings)


class ModelOpt(Format):
    own_leaves = frozenset({"weight_scale", "weight_scale_2", "weight_scale_inv"})
    # An affine KV cache subtracts its bias before rounding, and adds it again.
    ignored_leaves = Format.ignored_leaves | {"k_bias", "v_bias", "gate_up_proj_input_scale", "down_proj_input_scale"}
    title = "ModelOpt"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        algorithm = settings.get("quant_algo")
        self._by_layer = {name: _packing_of(each) for name, each in settings.get("quantized_layers", {}).items()}
        self._usual = None if algorithm in (None, "MIXED_PRECISION") else _packing_of(settings)
        self._packings = [each for each in dict.fromkeys((self._usual, *self._by_layer.values())) if each]
        self._excluded = [*settings.get("exclude_modules", ()), *settings.get("ignore", ())]
        self.title = f"ModelOpt {algorithm if self._usual else 'mixed precision'}"

    def matrices_of(self, module: StoredModule) -> Iterator[StoredMatrix]:
        if smoothing := next((leaf for leaf in module.tensors if "pre_quant_scale" in leaf), None):
            raise Unread(f"scales for a layer's inputs, such as {join(module.path, smoothing)}")
        if "weight_scale_inv" in module.tensors:  # left as the model was released
            yield from Fp8(self.settings).matrices_of(module)
            return
        for leaf, codes in module.tensors.items():
            if _scale_of(leaf) in module.tensors or (leaf == "weight" and dtype_of(codes) in _CODES):
                yield self._matrix(module, leaf)

    def expected(self, layer: str) -> Packing | None:
        names = spellings(layer)
        scopes = names | parents_of(names)
        if any(fnmatchcase(scope, pattern) for pattern in self._excluded for scope in scopes):
            return None
        return next((self._by_layer[name] for name in scopes if name in self._by_layer), self._usual)

    def _matrix(self, module: StoredModule, leaf: str) -> StoredMatrix:
        """The settings' names are the model's, which the files' may not be. So the tensors choose the packing."""
        code = _CODES.get(dtype_of(module[leaf]))
        if not (packings := [each for each in self._packings if each.code == code]):
            raise Unread(f"{join(module.path, leaf)} in {module[leaf].dtype}, which its settings don't call for")
        return first_that_fits(partial(_in_nibbles if code == "fp4" else _in_bytes, module, leaf), packings)


def _packing_of(settings: Mapping[str, Any]) -> Packing:
    if not (packing := _PACKINGS.get(str(settings["quant_algo"]).upper())):
        raise Unread(f"the algorithm {settings['quant_algo']}")
    if packing.group and (group := settings.get("group_size")):
        return replace(packing, group=group, block_rows=group if packing.block_rows > 1 else 1)
    return packing


def _scale_of(leaf: str) -> str:
    return "weight_scale" if leaf == "weight" else f"{leaf}_weight_scale"


def _in_bytes(module: StoredModule, leaf: str, packing: Packing) -> StoredMatrix:
    name, shape, scale = join(module.path, leaf), module[leaf].shape, _scale_of(leaf)
    parts, scales = module.names(codes=leaf, scales=scale), module[scale]
    if len(shape) == 3:
        if scales.numel not in (1, shape[0]):
            raise Unread(f"a stack of experts with scales such as {join(module.path, scale)}")
        return _UniformStack(name, shape, replace(_FP8, code=packing.code), parts, _decode_stack, oriented=False)
    if len(scales.shape) == 4:  # blocks, as (rows, 1, columns, 1)
        module = StoredModule(module.path, module.tensors | {scale: replace(scales, shape=scales.shape[::2])})
    return StoredMatrix(name, shape, byte_packing(module, scale, shape, packing), parts, _decode_bytes)


def _decode_bytes(stored: StoredMatrix, parts: Tensors) -> Packed:
    scales = parts["scales"]
    return decode_bytes(stored, {**parts, "scales": scales.squeeze((1, 3)) if scales.dim() == 4 else scales})


class _UniformStack(StoredMatrix):
    """Each expert has a single scale, so its rows can have one each whichever way round the model holds it."""

    def transposed(self) -> StoredMatrix:
        def decode(matrix: StoredMatrix, parts: Tensors) -> Packed:
            return _decode_stack(matrix, {**parts, "codes": parts["codes"].mT})

        return replace(self, shape=_swapped(self.shape), decode=decode)


def _decode_stack(stored: StoredMatrix, parts: Tensors) -> Packed:
    return decode_bytes(stored, {**parts, "scales": parts["scales"].flatten().expand(stored.shape[0])})


def _in_nibbles(module: StoredModule, leaf: str, packing: Packing) -> StoredMatrix:
    """gpt-oss's and Llama 4's stacks of experts have the inputs first, which shows in the shape of their scales."""
    scale, shape = _scale_of(leaf), module[leaf].shape
    inputs_first = len(shape) == 3 and module[scale].shape[-1:] == shape[-1:]
    *stack, rows, pairs = _swapped(shape) if inputs_first else shape
    groups = (*stack, rows, blocks(2 * pairs, packing.group))
    module.require(**{scale: _swapped(groups) if inputs_first else groups})
    module.require_dtype(scale, packing.scale_dtype)
    parts = module.names(codes=leaf, scales=scale)
    if packing.super_dtype:
        module.require_factors(f"{scale}_2", stack, rows)
        parts |= module.names(factors=f"{scale}_2")

    def decode(stored: StoredMatrix, parts: Tensors) -> Packed:
        codes, scales = (parts[name].mT if inputs_first else parts[name] for name in ("codes", "scales"))
        if packing.super_dtype:
            return nvfp4_matrix(packing, codes, scales, parts["factors"])
        return Packed(packing, codes, scales)

    return StoredMatrix(join(module.path, leaf), (*stack, rows, 2 * pairs), packing, parts, decode)


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])
