"""compressed-tensors: `weight` in bytes, or `weight_packed` along the inputs, and a scheme for each group of layers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from spanwise.checkpoint.headers import StoredTensor
from spanwise.findings import refusal
from spanwise.kernels.packed.layout import Code, Packed, Packing
from spanwise.quantization.formats.base import (
    COLUMNS,
    ROWS,
    Contents,
    Format,
    StoredMatrix,
    StoredModule,
    Tensors,
    Unread,
    blocks,
    dtype_of,
    first_that_fits,
    float_dtype,
)
from spanwise.quantization.formats.fp8 import byte_packing, decode_bytes
from spanwise.quantization.formats.integers import codes_in, crop_words, sorted_by_group, zeros_in
from spanwise.quantization.formats.nvfp4 import nvfp4_matrix

CODES: dict[tuple[str, int], Code] = {("int", 4): "uint4", ("int", 8): "int8", ("float", 8): "fp8", ("float", 4): "fp4"}
NVFP4 = "nvfp4-pack-quantized"
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized", NVFP4)
_STORED_AS: dict[tuple[str, torch.dtype | None], tuple[Code, ...]] = {
    ("weight_packed", torch.int32): ("uint4", "int8"),
    ("weight_packed", torch.uint8): ("fp4",),
    ("weight", torch.int8): ("int8",),
    ("weight", torch.float8_e4m3fn): ("fp8",),
}


class CompressedTensors(Format):
    title = "compressed-tensors"
    own_leaves = frozenset({"weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"})
    ignored_leaves = Format.ignored_leaves | {"weight_shape", "input_global_scale"}
    read_settings = frozenset({"transform_config"})

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if _turns_activations(settings.get("transform_config") or {}):
            message = "this checkpoint rotates activations as it runs (transform_config), which the model doesn't do."
            raise refusal("quantization", message, "use a checkpoint that was quantized without transforms")
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise Unread("sparse weights")
        groups = [group for group in (settings.get("config_groups") or {}).values() if "weights" in group]
        self._schemes = [(group["targets"], self._packing_of(group)) for group in groups if group["weights"]]
        if not self._schemes:
            raise Unread("a config without a scheme for weights")
        # Spanwise writes no version. Beside compressed-tensors 0.17 and 0.18, llm-compressor cut gpt-oss's interleaved
        # rows in halves and named those the gate and the up projection. Other tools didn't, and the files don't say.
        self._is_own = "spanwise_format" in settings or "version" not in settings
        release = tuple(map(int, re.findall(r"\d+", str(settings.get("version")))[:2]))
        self.separates_gates = self._is_own or not (0, 17) <= release < (0, 19)

    def ignores(self, leaf: str, stored: StoredTensor) -> bool:
        """`repack_moe` leaves an empty tensor."""
        return super().ignores(leaf, stored) or (leaf == "novices" and not stored.numel)

    def scan(self, tensors: Mapping[str, StoredTensor]) -> Contents:
        if scales := next((name for name in tensors if name.endswith(".down_proj_scale")), None):
            message = (
                f"llm-compressor's repack_moe has stored {scales.removesuffix('_scale')} with scales beside it, "
                "and the files don't say whether it holds codes or weights."
            )
            raise refusal("quantization", message, "save the model without repack_moe, with a layer for each expert")
        return super().scan(tensors)

    def matrices_of(self, module: StoredModule) -> Iterator[StoredMatrix]:
        leaf = "weight_packed" if "weight_packed" in module.tensors else "weight"
        codes = _STORED_AS.get((leaf, dtype_of(module[leaf])), ()) if leaf in module.tensors else ()
        # The config's names are the model's, which the files' may not be. So the shapes decide among the schemes.
        packings = [each for each in (self.expected(module.path), *(each for _, each in self._schemes)) if each]
        if packings := [each for each in dict.fromkeys(packings) if each.code in codes]:
            matrix = first_that_fits(partial(_in_words if leaf == "weight_packed" else _in_bytes, module), packings)
            yield replace(matrix, in_halves=not self._is_own and matrix.name.endswith(".gate_up_proj"))

    def expected(self, layer: str) -> Packing | None:
        if _is_target(layer, self.settings.get("ignore") or ()):
            return None
        named = (packing for targets, packing in self._schemes if _is_target(layer, targets))
        return next(named, None) or next((packing for targets, packing in self._schemes if "Linear" in targets), None)

    def _packing_of(self, group: Mapping[str, Any]) -> Packing:
        weights, layout = group["weights"], group.get("format") or self.settings.get("format")
        kind = str(weights.get("type", "int")), weights.get("num_bits", 8)
        if layout not in _LAYOUTS or kind not in CODES:
            raise Unread(f"{kind[1]}-bit {kind[0]} codes in the {layout} layout")
        rows, columns = 1, max(weights.get("group_size") or 0, 0)
        if block := weights.get("block_structure"):
            rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
        zeros = not weights.get("symmetric", True)
        if zeros and (rows > 1 or kind[0] == "float"):
            raise Unread("zero points for floats or for blocks")
        if layout == NVFP4:
            return Packing("fp4", columns, torch.float8_e4m3fn, super_dtype=torch.float32)
        scale_dtype = torch.uint8 if kind == ("float", 4) else torch.bfloat16
        return Packing(CODES[kind], columns, scale_dtype, rows, zeros, weights.get("actorder") in ("group", True))


def _is_target(layer: str, targets: Iterable[str]) -> bool:
    return any(re.match(each[3:], layer) if each.startswith("re:") else each == layer for each in targets)


def _turns_activations(transforms: Mapping[str, Any]) -> bool:
    """A transform of weights is in them already."""
    schemes = (transforms.get("config_groups") or {}).values()
    return any(not each["location"].startswith("weight") for scheme in schemes for each in scheme.get("apply", ()))


def _name(module: StoredModule, shape: tuple[int, ...]) -> str:
    """Where transformers has cut a repacked stack into its experts again, their tensors lie under `weight`."""
    return f"{module.path.removesuffix('.weight')}.weight" if len(shape) == 2 else module.path


def _in_bytes(module: StoredModule, packing: Packing) -> StoredMatrix:
    shape = module["weight"].shape
    packing = replace(byte_packing(module, "weight_scale", shape, packing), reordered=False)
    if packing.zeros:
        module.require(weight_zero_point=module["weight_scale"].shape)
    parts = module.names(codes="weight", scales="weight_scale", **_zero_points(packing))
    return StoredMatrix(_name(module, shape), shape, packing, parts, decode_bytes)


def _in_words(module: StoredModule, packing: Packing) -> StoredMatrix:
    codes = module["weight_packed"]
    *stack, rows, words = codes.shape
    columns = words * (8 if packing.code == "fp4" else 32) // packing.bits
    groups = blocks(columns, packing.group)
    module.require(weight_scale=(*stack, blocks(rows, packing.block_rows), groups))
    if packing.zeros and dtype_of(module["weight_zero_point"]) != torch.int32:
        raise Unread("zero points that aren't in words")
    if packing.zeros:
        module.require(weight_zero_point=(*stack, blocks(rows, 32 // packing.bits), groups))
    if reordered := "weight_g_idx" in module.tensors:
        module.require(weight_g_idx=(*stack, columns))
    shape, is_nvfp4 = (*stack, rows, columns), packing.super_dtype is not None
    packing = replace(packing, reordered=reordered)
    # Spanwise's earlier folders have NVFP4's scales in float16.
    if packing.code != "fp4" or (is_nvfp4 and dtype_of(module["weight_scale"]) != packing.scale_dtype):
        packing = replace(packing, scale_dtype=float_dtype(module["weight_scale"]), super_dtype=None)
    parts = module.names(codes="weight_packed", scales="weight_scale", groups="weight_g_idx", **_zero_points(packing))
    if is_nvfp4:  # Spanwise writes a multiplier, of which a divisor wouldn't be the exact inverse
        multiplies = packing.super_dtype and "weight_scale_2" in module.tensors
        part, leaf = ("factors", "weight_scale_2") if multiplies else ("divisors", "weight_global_scale")
        module.require_factors(leaf, stack, rows if packing.super_dtype else 1)
        parts |= module.names(**{part: leaf})
    crop = None if packing.code == "fp4" else partial(crop_words, {"codes": COLUMNS, "zeros": ROWS}, False)
    return StoredMatrix(_name(module, shape), shape, packing, parts, _decode_words, crop=crop)


def _zero_points(packing: Packing) -> dict[str, str]:
    """Older releases store them for symmetric schemes too, as zeros."""
    return {"zeros" if packing.zeros else "unused": "weight_zero_point"}


def _decode_words(stored: StoredMatrix, parts: Tensors) -> Packed:
    packing, rows = stored.packing, stored.shape[-2]
    if packing.super_dtype:
        factors = parts["factors"] if "factors" in parts else 1 / parts["divisors"].float()
        return nvfp4_matrix(packing, parts["codes"], parts["scales"], factors)
    zeros = zeros_in(parts["zeros"].mT, packing.bits)[..., :rows].mT if packing.zeros else None
    scales = parts["scales"].view(packing.scale_dtype)
    if "divisors" in parts:
        scales = scales.float() / parts["divisors"].reshape(-1, *[1] * (scales.dim() - 1))
    matrix = Packed(packing, codes_in(parts["codes"], packing.bits), scales, zeros)
    return sorted_by_group(stored, matrix, parts["groups"]) if packing.reordered else matrix
