"""The checkpoints that quantizers wrote, and altered copies of them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

CHECKPOINTS = Path(__file__).parent / "quantization" / "checkpoints"
NAMES = sorted(folder.name for folder in CHECKPOINTS.iterdir() if folder.is_dir())
# In the simulator each of these would cost seconds, and bring no packing or layer that another doesn't.
ON_THE_CPU = [name for name in NAMES if name.startswith(("autoround", "modelopt-mixed", "ct-mxfp4", "ct-nvfp4"))]
IDS = torch.tensor([[11, 52, 93, 34, 75]])


def config_of(folder):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] not in CONFIG_MAPPING:
        pytest.skip("this release of transformers has no such model")
    return config


def assert_reference(logits, folder, tolerance=1e-5):
    expected = load_file(folder / "reference.safetensors")["logits"]
    assert (logits.float() - expected).abs().max() <= tolerance * expected.abs().max()


def altered(tmp_path, name, settings=None, change=None):
    config, tensors = config_of(CHECKPOINTS / name), load_file(CHECKPOINTS / name / "model.safetensors")
    config["quantization_config"] |= settings or {}
    if change:
        change(tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path


def dropping(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def adding(name, *shape, value=0.0):
    return lambda tensors: tensors.update({name: torch.full(shape, value)})
