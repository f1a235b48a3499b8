"""Puts a module where a device map says, and makes it callable there."""

import inspect
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn

from spanwise.compat.environment import own_code_support, own_namespaces, reroute_kernels
from spanwise.compat.kernels.routing import PACKAGES
from spanwise.dotted import parents_of
from spanwise.planning.blocks import Place, find_blocks, join, named_tensors, place_of
from spanwise.runtime.calls import BlockCall, Conduct, Entry, Wrapper
from spanwise.runtime.routes import move, safe_copies
from spanwise.torch_internals import parse_to

# Besides `forward`, methods whose names have one of these words run the model: `generate`, `batch_chat`...
_ENTRY_WORDS = frozenset({"generate", "chat", "feature", "features", "encode"})


def device_of(place: Place) -> torch.device:
    return torch.device("cuda", place) if isinstance(place, int) else torch.device(place)


def apply_map(
    model: nn.Module, device_map: Mapping[str, Place], conduct: Conduct | None = None, record: bool = True
) -> None:
    """The map must cover the model and cut no block. Its first entry is home. `record` sets `hf_device_map`."""
    home = device_of(next(iter(device_map.values())))
    _strip(model)
    _settle(model, device_map)

    blocks = find_blocks(model)
    wrappers: list[Wrapper] = []
    for block in blocks:
        device = device_of(_place(block.name, device_map))
        if device.type == "meta":  # another process has it
            continue
        send_to = home if block.ends_stack and device != home else None
        wrappers += [BlockCall(module, device, send_to) for module in _callables(block.module)]
    above_blocks = parents_of(block.name for block in blocks)
    for module in {model, *map(model.get_submodule, above_blocks)}:
        wrappers += [Entry(module, name, home) for name in _entry_names(module)]

    split = len(set(device_map.values())) > 1
    wrappers += [_Move(model, name, home) for name in ("to", "cuda", "cpu")]
    for wrapper in wrappers:
        wrapper.conduct = replace(conduct or Conduct(), compiles=not split)
    for module in model.modules():
        if hasattr(module, "get_compiled_call") and split:
            _Uncompiled(module, "get_compiled_call", home)
        if record and hasattr(module, "save_pretrained") and (module is model or hasattr(module, "generate")):
            _record_map(model, module, device_map)
    if home.type == "cuda" and torch.cuda.device_count() > 1:
        weakref.finalize(model, safe_copies.hold())
    if _brings_code(model):
        weakref.finalize(model, own_code_support.hold())
        reroute_kernels(model)


def _brings_code(model: nn.Module) -> bool:
    """A model that doesn't come from transformers needs support only if something has imported an attention package."""
    from_transformers = any(hasattr(module, "save_pretrained") for module in model.modules())
    return any(package in sys.modules for package in PACKAGES) or (from_transformers and bool(own_namespaces(model)))


class _Move(Wrapper):
    """`model.cuda()` on a split model changes nothing, as on one big GPU. Any other move places the model anew."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
        model, split = self.module, not self.conduct.compiles
        device, dtype = parse_to(*args, **kwargs)[:2] if self.__name__ == "to" else (torch.device(self.__name__), None)
        if self.__name__ == "cuda" and (named := args[0] if args else kwargs.get("device")) is not None:
            device = device_of(named)
        if split and device in (torch.device("cuda"), self.device):
            return model.to(dtype) if dtype else model
        self.__wrapped__(*args, **kwargs)
        if device is not None:
            settle_on_its_device(model, self.conduct)
        return model


def settle_on_its_device(model: nn.Module, conduct: Conduct) -> None:
    """For a model that has been moved whole."""
    device = next((tensor.device for _, tensor in named_tensors(model)), torch.device("cpu"))
    if device.type in ("cpu", "cuda"):
        place: Place = device.index if device.type == "cuda" else "cpu"
        apply_map(model, {"": place}, conduct, record=hasattr(model, "hf_device_map"))
    else:
        _strip(model)


class _Uncompiled(Wrapper):
    """With a static cache `generate()` compiles to CUDA graphs, which can't hold a copy through the host."""

    def call(self, args: object, kwargs: object) -> nn.Module:
        return self.module


def _record_map(model: nn.Module, part: nn.Module, device_map: Mapping[str, Place]) -> None:
    """transformers reads `hf_device_map` to lay out caches, and to know that a pipeline mustn't move the model."""
    path = next(name for name, module in model.named_modules() if module is part)
    prefix = f"{path}." if path else ""
    inside = {name.removeprefix(prefix): place for name, place in device_map.items() if name.startswith(prefix)}
    vars(part)["hf_device_map"] = inside or {"": _place(path, device_map)}


def _strip(model: nn.Module) -> None:
    """Remove an earlier placement, ours or accelerate's."""
    for module in model.modules():
        for value in list(vars(module).values()):
            if isinstance(value, Wrapper):
                value.remove()
        if hasattr(module, "_hf_hook"):
            remove_hook_from_module(module)
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward


def _settle(model: nn.Module, device_map: Mapping[str, Place]) -> None:
    """Move what isn't in its place yet. A tensor with several owners stays tied, on the device of the first."""
    settled: dict[torch.Tensor, torch.Tensor] = {}
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, tensor in list(table.items()):
                if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
                    continue
                place = place_of(join(path, name), device_map)
                if tensor not in settled:
                    scalar = table is vars(module) and tensor.dim() == 0
                    settled[tensor] = tensor if scalar or place is None else _moved(tensor, device_of(place))
                table[name] = settled[tensor]


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device:
        return tensor
    with torch.no_grad():
        if type(tensor) is nn.Parameter:  # keeps its identity, for optimizers and for whatever else points at it
            tensor.data, tensor.grad = move(tensor.data, device), None
            return tensor
        with safe_copies.held():  # a quantized parameter moves more than itself
            return tensor.to(device)


def _place(name: str, device_map: Mapping[str, Place]) -> Place:
    place = place_of(name, device_map)
    assert place is not None, f"the device map leaves out {name}"
    return place


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _callables(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or the members of a block that is only a container."""
    if _has_forward(module):
        yield module
    else:
        for child in module.children():
            yield from _callables(child)


def _entry_names(module: nn.Module) -> Iterator[str]:
    if _has_forward(module):
        yield "forward"
    for name in dir(type(module)):
        runs_model = not name.startswith(("_", "can_")) and _ENTRY_WORDS.intersection(name.split("_"))
        if runs_model and inspect.isfunction(inspect.getattr_static(type(module), name)):
            yield name
