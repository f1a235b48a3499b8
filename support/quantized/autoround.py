"""AutoRound's checkpoints, by its own quantizer. Its own layers expand them."""

import shutil
import tempfile
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
from auto_round.export.export_to_awq.utils import dequantize_gemm

from support.quantized import folders, sources


def quantize(source, folder, layout, **settings):
    plain = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True, "enable_torch_compile": False}
    with tempfile.TemporaryDirectory() as scratch:
        quantizer = AutoRound(str(source), bits=4, group_size=sources.GROUP_SIZE, **plain, **settings)
        quantizer.quantize_and_save(scratch, format=layout)
        shutil.copytree(next(Path(scratch).rglob("config.json")).parent, folder, dirs_exist_ok=True)


def dequantize(tensors, settings):
    layout = settings["packing_format"]
    for name in folders.layers_with(tensors, ".qweight"):
        own, parts = settings | settings.get("extra_config", {}).get(name, {}), folders.take_layer(tensors, name)
        bits, group = own["bits"], own["group_size"]
        parts["scales"] = parts["scales"].float()
        if "awq" in layout:
            tensors[f"{name}.weight"] = dequantize_gemm(
                parts["qweight"], parts["qzeros"], parts["scales"], bits, group
            ).T
            continue
        inputs, outputs = len(parts["qweight"]) * 32 // bits, parts["qweight"].shape[1]
        kind = dynamic_import_quant_linear_for_packing(layout, bits, group, own["sym"])
        layer = kind(bits, group, inputs, outputs, bias=False)
        layer.load_state_dict(parts, assign=True)
        tensors[f"{name}.weight"] = layer(torch.eye(inputs)).T
    return tensors
