"""`save_pretrained` for a model with packed layers. It writes compressed-tensors, where that can hold them.

It can't hold most of GGUF's types, so a model with those is written at full size. A packed embedding always is.

transformers reads only some of that rightly, and leaves the other weights random. Such a folder is marked so that it
refuses. An unknown `quant_method` wouldn't do for that: transformers 5 passes over it, with a warning.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spanwise.kernels.packed.layout import UINT4_ZERO, Packed, Packing
from spanwise.quantization.formats.compressed_tensors import CODES, NVFP4
from spanwise.quantization.formats.integers import words_of
from spanwise.quantization.formats.mxfp4 import MXFP4
from spanwise.quantization.layers.embedding import PackedEmbedding
from spanwise.quantization.layers.experts import (
    expanded_weights,
    is_fused_experts,
    is_interleaved,
    is_packed,
    unpack_if_assigned,
    weight_names,
)
from spanwise.quantization.layers.linear import JoinedLinear, PackedLayer, PackedLinear
from spanwise.quantization.layers.matrix import PARTS, PackedMatrix
from spanwise.utils.override import Override
from spanwise.utils.scoped import patched
from spanwise.utils.versions import TRANSFORMERS_5

FORMAT_VERSION = 1  # `spanwise_format` in the quantization_config. The first folders had none
_REFUSED = "only Spanwise can load this folder"  # a `quantization_status` that compressed-tensors rejects, and quotes


def make_saveable(model: nn.Module) -> None:
    """Its parts too, such as a vision model's language model."""
    for part in model.modules():
        if hasattr(part, "save_pretrained"):
            Override(part, "save_pretrained", partial(_save_pretrained, part))


def _save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
    save = partial(type(model).save_pretrained, model, *args)
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        return save(**options)
    experts = [module for module in model.modules() if is_fused_experts(module)]
    for module in filter(is_packed, experts):
        unpack_if_assigned(module)
    holders = [name for name, module in model.named_modules() if isinstance(module, PackedMatrix)]
    packed = {f"{name}.{part}" for name in holders for part in PARTS}
    packed |= {f"{name}.places" for name, module in model.named_modules() if isinstance(module, JoinedLinear)}
    given = options.pop("state_dict", None) or model.state_dict()
    tensors = {name: tensor for name, tensor in given.items() if name not in packed}
    stays_packed = all(map(_fits_compressed_tensors, model.modules()))
    tensors |= _at_full_size(model, everything=not stays_packed)
    for name, module in model.named_modules():
        if _was_conv1d(module) and (key := f"{name}.weight") in tensors:  # it has been expanded since
            tensors[key] = tensors[key].T.contiguous()
    matrices = dict(_matrices(model)) if stays_packed else {}
    settings: dict[str, Any] | None = None
    if matrices and _is_as_gpt_oss(model, matrices) and all(map(is_packed, experts)):
        settings = {"quant_method": "mxfp4"}
        for name, matrix in matrices.items():
            tensors |= {f"{name}_blocks": matrix.codes.unflatten(-1, (-1, 16)), f"{name}_scales": matrix.scales}
    elif matrices:
        settings = _settings(model, matrices)
        for name, matrix in matrices.items():
            tensors |= {f"{name}.{leaf}": tensor.contiguous() for leaf, tensor in _tensors(matrix)}
    if settings:
        settings["spanwise_format"] = FORMAT_VERSION
        options["save_original_format"] = False  # its conversions would take a packed stack for the weights themselves
    with ExitStack() as stack:
        stack.enter_context(patched(model.config, quantization_config=settings))
        if settings is None:
            del model.config.quantization_config
            stack.callback(setattr, model.config, "quantization_config", None)
        return save(state_dict=tensors, **options)


def _is_table(module: nn.Module) -> bool:
    """Whether it is a packed embedding, or is tied to one."""
    return isinstance(module, PackedEmbedding) or (isinstance(module, PackedLayer) and bool(module.tied))


def _fits_compressed_tensors(module: nn.Module) -> bool:
    if not isinstance(module, PackedMatrix) or _is_table(module):
        return not isinstance(module, JoinedLinear)
    packing = module.packing
    has_usual_scales = not packing.mins and (not packing.super_dtype or packing.code == "fp4")
    return packing.code in CODES.values() and has_usual_scales and not (packing.reordered and packing.code[:2] == "fp")


def _at_full_size(model: nn.Module, everything: bool) -> dict[str, Tensor]:
    """In host memory, the weights of the packed embeddings, or of all packed layers. A tied one is there once."""
    weights, modules, host = {}, dict(model.named_modules()), torch.device("cpu")
    if everything:
        warnings.warn("safetensors have no format for this model's packing, so it is saved at full size.", stacklevel=4)
    for name, module in modules.items():
        if isinstance(module, PackedLayer) and (everything or _is_table(module)):
            if module is next((each for each in module.tied if each in modules.values()), module):
                weights[f"{name}.weight"] = module.expanded(host)
        elif everything and is_fused_experts(module) and is_packed(module):
            weights |= {f"{name}.{leaf}": weight for leaf, weight in expanded_weights(module, host)}
    return weights


def _was_conv1d(module: nn.Module) -> bool:
    """GPT-2's layers, whose files have the matrix transposed, become `nn.Linear` as they are packed."""
    return isinstance(module, nn.Linear) and hasattr(module, "nf")


def _is_as_gpt_oss(model: Any, matrices: dict[str, Packed]) -> bool:
    """Whether the model came in the layout that gpt-oss is released in, and still fits it."""
    came_so = (getattr(model.config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"
    return came_so and all(matrix.packing == MXFP4 and matrix.codes.dim() == 3 for matrix in matrices.values())


def _transformers_reads(model: Any, matrices: dict[str, Packed]) -> bool:
    """Whether no release would misread these: plain packings, in layers that none of them renames or fuses."""
    if TRANSFORMERS_5:
        from transformers.conversion_mapping import get_model_conversion_mapping

        if get_model_conversion_mapping(model, add_legacy=False):
            return False
    if len({_layout(matrix.packing) for matrix in matrices.values()}) > 1:
        return False
    layers = dict(model.named_modules())
    return not model.config.sub_configs and all(
        isinstance(layer := layers.get(name), PackedLinear)
        and not _was_conv1d(layer)
        and "expert" not in name
        and _is_plain(matrix)
        for name, matrix in matrices.items()
    )


def _is_plain(matrix: Packed) -> bool:
    """Releases of compressed-tensors either read these packings rightly or raise."""
    packing = matrix.packing
    is_even = not (matrix.columns % (packing.group or 8) or matrix.rows % packing.block_rows)
    has_usual_zeros = not packing.zeros or (packing.code == "uint4" and bool(packing.group))
    has_usual_blocks = packing.block_rows == 1 or packing.code == "fp8"
    return packing.code != "fp4" and not packing.reordered and is_even and has_usual_zeros and has_usual_blocks


def _matrices(model: nn.Module) -> Iterator[tuple[str, Packed]]:
    """Each packed matrix on the CPU, under its module's name. Experts are named one by one, where they can be."""
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear) and not _is_table(module):
            yield name, _on_cpu(module)
        elif is_fused_experts(module) and is_packed(module):
            yield from _expert_matrices(name, module)


def _expert_matrices(name: str, experts: Any) -> Iterator[tuple[str, Packed]]:
    stacks = [_on_cpu(holder) for holder in experts.stacks]
    half, can_part = stacks[0].rows // 2, not (is_interleaved(experts) or getattr(experts, "has_bias", False))
    if weight_names(experts)[0] == "gate_up_proj" and len(stacks) == 2:
        if not can_part or half % stacks[0].packing.block_rows:
            yield from zip((f"{name}.{leaf}" for leaf in weight_names(experts)), stacks, strict=True)
            return
        stacks[:1] = stacks[0].narrow(0, half), stacks[0].narrow(half, 2 * half)
    for leaf, stack in zip(("gate_proj", "up_proj", "down_proj")[-len(stacks) :], stacks, strict=True):
        for expert in range(len(stack.codes)):
            yield f"{name}.{expert}.{leaf}", stack.select(expert).map(torch.clone)


def _on_cpu(holder: PackedMatrix) -> Packed:
    """GPTQ stores zero points for symmetric matrices too, which other programs read best without."""
    matrix = holder.packed._replace(table=None).map(lambda tensor: tensor.detach().cpu()).in_rows()
    if matrix.zeros is not None and (matrix.zeros == (UINT4_ZERO if matrix.packing.bits == 4 else 0)).all():
        return matrix._replace(packing=replace(matrix.packing, zeros=False), zeros=None)
    return matrix


def _tensors(matrix: Packed) -> Iterator[tuple[str, Tensor]]:
    packing = matrix.packing
    is_fp8 = packing.scale_dtype == torch.float8_e4m3fn
    yield "weight_scale", matrix.scales.view(packing.scale_dtype) if is_fp8 else matrix.scales
    if matrix.super_scales is not None:  # a multiplier for each row, which the usual divisor couldn't be exactly
        yield "weight_scale_2", matrix.super_scales
    elif _layout(packing) == NVFP4:
        yield "weight_global_scale", torch.ones(1)
    if packing.code in ("fp8", "fp4"):
        yield (
            ("weight", matrix.codes.view(torch.float8_e4m3fn)) if packing.bits == 8 else ("weight_packed", matrix.codes)
        )
        return
    codes = matrix.unpacked_codes()
    if matrix.order is not None:
        places = matrix.order.argsort()
        codes = codes.index_select(-1, places)
        yield "weight_g_idx", (places // matrix.group).int()
    yield "weight_packed", words_of(codes, packing.bits)
    yield "weight_shape", torch.tensor([matrix.rows, matrix.columns])
    if matrix.zeros is not None:
        yield "weight_zero_point", words_of(matrix.zeros.mT, packing.bits).mT


def _settings(model: Any, matrices: dict[str, Packed]) -> dict[str, Any]:
    names = defaultdict(list)
    for name, matrix in matrices.items():
        names[matrix.packing].append(name)
    usual = max(names, key=lambda packing: len(names[packing]))
    targets = {packing: ["Linear"] if packing == usual else names[packing] for packing in names}
    if is_readable := _transformers_reads(model, matrices):
        targets = {packing: [_pattern(names[packing], model.base_model_prefix)] for packing in names}
    groups = [_scheme(packing, targets[packing]) for packing in names]
    layouts = {group["format"] for group in groups}
    unpacked = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed" if is_readable else _REFUSED,
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [name for name in unpacked if name not in matrices],
    }


def _pattern(names: list[str], prefix: str) -> str:
    """A target for exactly these layers, under another head or none too."""
    choices = "|".join(re.escape(name.removeprefix(f"{prefix}.")) for name in names)
    return rf"re:(.*\.)?({choices})$"


def _scheme(packing: Packing, targets: list[str]) -> dict[str, Any]:
    kind, bits = next(key for key, code in CODES.items() if code == packing.code)
    weights: dict[str, Any] = {"type": kind, "num_bits": bits, "symmetric": not packing.zeros, "strategy": "channel"}
    if packing.block_rows > 1:
        weights |= {"strategy": "block", "block_structure": [packing.block_rows, packing.group]}
    elif packing.group:
        weights |= {"strategy": "tensor_group" if _layout(packing) == NVFP4 else "group", "group_size": packing.group}
    if packing.reordered:
        weights["actorder"] = "group"
    return {"targets": targets, "format": _layout(packing), "weights": weights}


def _layout(packing: Packing) -> str:
    if packing.code == "fp4":
        return "mxfp4-pack-quantized" if packing.scale_dtype == torch.uint8 else NVFP4
    return "float-quantized" if packing.code == "fp8" else "pack-quantized"
