"""transformers' own norms, RoPE and activations, with arguments laid out as in a step, and a way to run them fused."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from torch import nn

from spanwise.utils.scoped import scoped_value
from spanwise.worker.cache.views import current_view
from spanwise.worker.fusion import fuse_modules
from spanwise.worker.replacements import Replacements


def modeling(family):
    return import_module(f"transformers.models.{family}.modeling_{family}")


class Calling(nn.Module):
    def __init__(self, function, **constants):
        super().__init__()
        self.function = partial(function, **constants)

    def forward(self, *tensors):
        return self.function(*tensors)


def fused(module):
    """The function that calls a module as a step does. It has the module's `replacements`."""

    def in_step(*args, **kwargs):
        with torch.inference_mode(), scoped_value(current_view, object()):
            return module(*args, **kwargs)

    in_step.replacements = Replacements()
    fuse_modules(module.modules(), in_step.replacements)
    return in_step


@dataclass
class Formula:
    build: Callable  # the module, for a width
    shapes: (
        Callable  # of its arguments, for rows, tokens and that width. Those with 4 axes are transposed, as heads are
    )
    width: int  # of a real model

    def make(self, device, dtype, rows, tokens, width=None):
        torch.manual_seed(0)
        module, width = self.build(width or self.width), width or self.width
        for weight in module.parameters():
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5 if weight.dim() > 1 else 1)
        arguments = [(3 * torch.randn(shape)).to(device, dtype) for shape in self.shapes(rows, tokens, width)]
        return module.to(device, dtype), [each.transpose(1, 2) if each.dim() == 4 else each for each in arguments]


def _norm(family, name, inputs=1, width=5120):
    return Formula(lambda size: getattr(modeling(family), name)(size), lambda *shape: [shape] * inputs, width)


def _rope(family, name="apply_rotary_pos_emb", share=1, **constants):
    def build(width):
        function = getattr(modeling(family), name)
        if isinstance(function, nn.Module):  # the `kernels` package has wrapped it
            function = next(filter(callable, (cell.cell_contents for cell in type(function).forward.__closure__)))
        return Calling(function, **constants)

    def shapes(rows, tokens, width):
        return [(rows, tokens, 8, width), (rows, tokens, 2, width), *[(1, tokens, width // share)] * 2]

    return Formula(build, shapes, 128)


def _gated(activation):
    def build(width):
        sizes = {"hidden_size": 16, "intermediate_size": width}
        return modeling("mistral").MistralMLP(SimpleNamespace(hidden_act=activation, **sizes))

    return Formula(build, lambda rows, tokens, width: [(rows, tokens, 16)], 17408)


def _clamped_gate(width):
    settings = SimpleNamespace(alpha=1.702, limit=7.0)
    return Calling(partial(modeling("gpt_oss").GptOssExperts._apply_gate, settings))


def _by_sections(q, k, cos, sin):
    """Multimodal RoPE as Qwen2-VL has it in transformers 4: three kinds of position take turns along a head."""
    sections = [cos.shape[-1] // 8 * share for share in (1, 2, 1)] * 2
    cos, sin = (torch.cat([part[n % 3] for n, part in enumerate(each.split(sections, -1))], -1) for each in (cos, sin))
    return tuple(x * cos[:, None] + _rotate_half(x) * sin[:, None] for x in (q, k))


def _rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _multimodal_shapes(rows, tokens, width):
    return [(rows, tokens, 8, width), (rows, tokens, 2, width), *[(3, tokens, rows, width)] * 2]


FORMULAS = {
    "RMS norm": _norm("llama", "LlamaRMSNorm"),
    "norm with 1 + weight": _norm("gemma2", "Gemma2RMSNorm"),
    "layer norm": _norm("cohere", "CohereLayerNorm"),
    "gated norm": _norm("qwen3_next", "Qwen3NextRMSNormGated", inputs=2, width=128),
    "norm in groups": Formula(
        lambda width: modeling("zamba2").Zamba2RMSNormGated(width, width // 4), lambda *shape: [shape] * 2, 4096
    ),
    "RoPE": _rope("llama"),
    "partial RoPE": _rope("qwen3_next", share=4),
    "interleaved RoPE": _rope("glm4", share=2),
    "multimodal RoPE": Formula(lambda width: Calling(_by_sections), _multimodal_shapes, 128),
    "SiLU gate": _gated("silu"),
    "GELU gate": _gated("gelu"),
    "tanh GELU gate": _gated("gelu_pytorch_tanh"),
    "clamped gate": Formula(_clamped_gate, lambda rows, tokens, width: [(rows * tokens, 2 * width)], 2880),
}
