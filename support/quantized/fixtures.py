"""Turning a written checkpoint into a test fixture with reference logits."""

import json
import shutil

import torch
import transformers
from safetensors.torch import save_file

from support.quantized import folders, sources

INPUT_IDS = [[11, 52, 93, 34, 75]]
_LOCAL = {"_name_or_path", "offload_to_disk_path"}


def logits(expanded):
    model_class = sources.model_class(transformers.AutoConfig.from_pretrained(expanded))
    model, report = model_class.from_pretrained(
        expanded, dtype=torch.float32, use_kernels=False, output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"{expanded.name} does not match its model: {report}")
    with torch.no_grad():
        return model(input_ids=torch.tensor(INPUT_IDS)).logits


def save(fixture, written):
    shutil.rmtree(fixture, ignore_errors=True)
    fixture.mkdir(parents=True)
    shutil.copyfile(written / "model.safetensors", fixture / "model.safetensors")
    for name in ("config.json", "quantize_config.json", "hf_quant_config.json"):
        if (written / name).exists():
            folders.write_json(fixture / name, json.loads((written / name).read_text(), object_hook=_portable))
    save_file({"logits": logits(folders.expanded(written))}, fixture / "reference.safetensors")


def _portable(settings):
    return {key: value for key, value in settings.items() if key not in _LOCAL}
