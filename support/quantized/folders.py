"""Reading and writing the tensors and the config of a checkpoint folder."""

import json

from safetensors.torch import load_file, save_file


def expanded(folder):
    return folder.with_name(f"{folder.name}.expanded")


def original(folder):
    """Where a writer keeps the checkpoint as it was before its tensors were rearranged."""
    return folder.with_name(f"{folder.name}.original")


def read(folder):
    tensors = {name: value for file in sorted(folder.glob("*.safetensors")) for name, value in load_file(file).items()}
    return json.loads((folder / "config.json").read_text()), tensors


def write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    tensors = {name: value.contiguous() for name, value in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def write_json(file, content):
    file.write_text(json.dumps(content, indent=2) + "\n")


def layers_with(tensors, suffix):
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def take_layer(tensors, layer):
    """Remove a layer's tensors, all but its bias, and return them under their local names."""
    names = [name for name in tensors if name.startswith(f"{layer}.") and name != f"{layer}.bias"]
    return {name.removeprefix(f"{layer}."): tensors.pop(name) for name in names}
