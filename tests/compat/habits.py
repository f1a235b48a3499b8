"""A checkpoint of the model in own_code/, and its answers worked out with nothing but PyTorch."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import conv2d, layer_norm, linear
from torchvision.transforms.functional import to_tensor

import tiny

WIDTH, DEPTH, ROWS = 32, 6, 264


def weights():
    shapes = {"table.weight": (ROWS, WIDTH), "patches.weight": (WIDTH, 3, 4, 4), "patches.bias": (WIDTH,)}
    for layer in [f"eye.{index}" for index in range(3)] + [f"layers.{index}" for index in range(DEPTH)]:
        for part, size in (("mix", 3 * WIDTH), ("out", WIDTH)):
            shapes |= {f"{layer}.{part}.weight": (size, WIDTH), f"{layer}.{part}.bias": (size,)}
        if layer.startswith("layers"):
            shapes |= dict.fromkeys((f"{layer}.norm.weight", f"{layer}.norm.bias"), (WIDTH,))
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) / 5
        for name, shape in (shapes | {"picture_mark": (WIDTH,)}).items()
    }


def save(folder, **config):
    shutil.copytree(Path(__file__).with_name("own_code"), folder, ignore=shutil.ignore_patterns("__pycache__"))
    classes = {"AutoConfig": "configuration_habits.HabitsConfig", "AutoModelForCausalLM": "modeling_habits.HabitsModel"}
    fields = {"model_type": "habits", "auto_map": classes, "torch_dtype": "float32", "transformers_version": "4.40.0"}
    (folder / "config.json").write_text(json.dumps(fields | {"vision_config": {"image_size": 8}} | config))
    save_file(weights(), folder / "model.safetensors", metadata={"format": "pt"})
    tiny.byte_tokenizer(None).save_pretrained(folder)
    return folder


def logits(ids, image=None):
    stored = weights()

    def of(name):
        return stored[f"{name}.weight"], stored[f"{name}.bias"]

    def attention(x, name, mask):
        q, k, v = linear(x, *of(f"{name}.mix")).unflatten(-1, (3, 4, -1)).permute(1, 2, 0, 3)
        return linear(((q @ k.mT / 8**0.5 + mask).softmax(-1) @ v).transpose(0, 1).flatten(1), *of(f"{name}.out"))

    x = stored["table.weight"][ids]
    if image:
        seen = conv2d(to_tensor(image.resize((8, 8))), *of("patches"), stride=4).flatten(1).T
        for index in range(3):
            seen = seen + attention(seen, f"eye.{index}", 0)
        x = torch.cat([seen + stored["picture_mark"], x])
    waves = (torch.arange(len(x))[:, None] * (torch.arange(WIDTH) + 1.0)).sin()
    future = torch.full((len(x), len(x)), -torch.inf).triu(1)
    for index in range(DEPTH):
        name = f"layers.{index}"
        x = x + (1 + index / 4) * attention(layer_norm(x, [WIDTH], *of(f"{name}.norm")) + waves, name, future)
    return x @ stored["table.weight"].T


def answer(ids, image=None):
    for _ in range(6):
        ids = [*ids, int(logits(ids, image)[-1].argmax())]
    return ids[-6:]
