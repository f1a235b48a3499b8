"""compressed-tensors checkpoints, by LLM Compressor."""

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle import forward
from llmcompressor import oneshot
from llmcompressor.modeling import repack_moe
from llmcompressor.modifiers.quantization import QuantizationModifier

from support.quantized import folders, sources

IGNORED = ["lm_head", "re:.*visual.*", r"re:.*\.gate$", "re:.*shared_expert_gate$", "re:.*router$"]


def quantize(source, folder, preset, repack=False, **weights):
    config = transformers.AutoConfig.from_pretrained(source)
    model = sources.model_class(config).from_pretrained(source, dtype=torch.bfloat16, use_kernels=False)
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"] |= weights
    if scheme["input_activations"] and scheme["input_activations"]["group_size"]:
        scheme["input_activations"]["group_size"] = weights.get("block_structure", [sources.GROUP_SIZE])[-1]
    recipe = QuantizationModifier(config_groups={"group_0": QuantizationScheme(**scheme)}, ignore=IGNORED)
    rows = [{key: torch.tensor(value) for key, value in row.items()} for row in sources.calibration()]
    oneshot(model=model, processor=sources.tokenizer(), recipe=recipe, dataset=torch.utils.data.DataLoader(rows))
    model.save_pretrained(folder, save_compressed=True)
    if repack:  # the reference comes from the experts as they were before
        folder.rename(folders.original(folder))
        repack_moe(model).save_pretrained(folder)


def dequantize(tensors, settings):
    (group,) = settings["config_groups"].values()
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    for layer in folders.layers_with(tensors, ".weight_scale"):
        parts = folders.take_layer(tensors, layer)
        if parts["weight_scale"].dtype == torch.bfloat16:  # the product takes the type of the scales
            parts["weight_scale"] = parts["weight_scale"].float()
        if "weight_global_scale" in parts:  # the compressor would round to bfloat16
            rows, pairs = parts["weight_packed"].shape
            codes = unpack_fp4_from_uint8(parts["weight_packed"], rows, 2 * pairs, dtype=torch.float32)
            scales, divisor = parts["weight_scale"].float(), parts["weight_global_scale"]
            weight = forward.dequantize(codes, scales, args=QuantizationScheme(**group).weights, global_scale=divisor)
        else:
            weight = compressor.decompress(parts, QuantizationScheme(**group))["weight"]
        tensors[f"{layer}.weight"] = weight
    return tensors
