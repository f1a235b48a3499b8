"""ModelOpt's checkpoints, by its own quantizer and export."""

import copy

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

from support.quantized import sources

_BLOCK = 32


def quantize(source, folder, presets):
    """`presets` names one of ModelOpt's for each pattern of layers. Later ones win."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, use_kernels=False)
    settings = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    rules = [rule | {"enable": True} for layers, name in presets.items() for rule in _rules(layers, getattr(mtq, name))]
    settings["quant_cfg"][1:3] = rules + mtq.FP8_KV_CFG["quant_cfg"]
    ids = torch.tensor([row["input_ids"] for row in sources.calibration()[:2]])
    mtq.quantize(model, settings, lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=folder)


def _rules(layers, preset):
    for rule in copy.deepcopy(preset["quant_cfg"]):
        if "cfg" in rule:
            if -2 in (rule["cfg"].get("block_sizes") or ()):
                rule["cfg"]["block_sizes"] |= {-1: _BLOCK, -2: _BLOCK}
            yield rule | {"quantizer_name": layers + rule["quantizer_name"]}


def dequantize(tensors, settings):
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        is_stack = not name.endswith(".weight_scale")  # of experts, with the inputs first
        weight = name.removesuffix("_weight_scale" if is_stack else "_scale")
        codes, scale, second = tensors[weight], tensors.pop(name), tensors.pop(f"{name}_2", None)
        if is_stack and second is not None:
            tensors[weight] = _expanded(codes.mT.contiguous(), scale.mT, second).mT
        else:
            tensors[weight] = _expanded(codes, scale, second)
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale")}


def _expanded(codes, scale, second):
    shape = torch.Size((*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)))
    if second is not None:
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scale, double_scale=second, block_sizes={-1: 16}
        )
    if scale.dtype == torch.uint8:
        kind = MXFP4QTensor if codes.dtype == torch.uint8 else MXFP8QTensor
        return kind(shape, torch.float32, codes).dequantize(scale=scale, block_sizes={-1: 32})
    if scale.dim() == 4:
        blocks = {-1: _BLOCK, -2: _BLOCK}
        return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale[:, 0, :, 0], block_sizes=blocks)
    return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale[:, None] if scale.dim() else scale)
