"""Writing quantized checkpoints and, beside each, its expansion to float32."""

import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from support.quantized import folders, sources


def write(root, recipes):
    """Run each library in a process of its own, because GPTQModel replaces transformers' expert classes."""
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # it fails with the one it picks on two cores
    for module in dict.fromkeys(module for module, _ in recipes.values()):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name in [name for name, recipe in recipes.items() if recipe[0] == module]:
                with tempfile.TemporaryDirectory() as scratch:
                    source = save_source(Path(scratch), name)
                    pool.submit(write_one, source, root / name, *recipes[name]).result()


def save_source(folder, name):
    # GPTQModel's AWQ needs as many key heads as query heads.
    changes = {"num_key_value_heads": sources.TEXT["num_attention_heads"]} if name.startswith("awq") else {}
    return sources.save(folder, name.split("-")[-1], **changes)


def write_one(source, folder, module, settings):
    writer = importlib.import_module(f"support.quantized.{module}")
    writer.quantize(source, folder, **settings)

    config, tensors = folders.read(folders.original(folder) if folders.original(folder).exists() else folder)
    tensors = writer.dequantize(tensors, config.pop("quantization_config"))
    if config["model_type"] in ("gpt_oss", "llama4_text"):
        fuse_experts(tensors, interleaved=config["model_type"] == "gpt_oss")
    for part in (config, config.get("text_config", {}), config.get("vision_config", {})):
        part["dtype"] = "float32"
    folders.write(folders.expanded(folder), config, {name: value.float() for name, value in tensors.items()})
    for each in (folder, folders.expanded(folder)):
        sources.tokenizer().save_pretrained(each)


def fuse_experts(tensors, interleaved):
    """For the models whose experts transformers reads only as stacks, with the inputs first."""
    for path in folders.layers_with(tensors, ".0.down_proj.weight"):
        count = sum(name.startswith(path) and name.endswith(".down_proj.weight") for name in tensors)
        for leaf, suffix in (("weight", ""), ("bias", "_bias")):
            if f"{path}.0.down_proj.{leaf}" in tensors:
                gate, up, down = (
                    torch.stack([tensors.pop(f"{path}.{expert}.{part}_proj.{leaf}").t() for expert in range(count)])
                    for part in ("gate", "up", "down")
                )
                both = torch.stack((gate, up), -1).flatten(-2) if interleaved else torch.cat((gate, up), -1)
                tensors |= {f"{path}.gate_up_proj{suffix}": both, f"{path}.down_proj{suffix}": down}
