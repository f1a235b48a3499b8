"""Puts a model's tensors where a device map says, and installs the hooks that run it there."""

import inspect
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from spanwise.compat.own_code import own_namespaces
from spanwise.compat.stand_ins.routing import PACKAGES, reroute_kernels
from spanwise.hardware.transfers import move
from spanwise.kernels import sinks  # noqa: F401  # a model that is unpickled may name this attention
from spanwise.patches import own_code_support, safe_copies
from spanwise.planning.blocks import find_blocks, named_tensors, place_of
from spanwise.planning.experts import routed_experts
from spanwise.planning.plan import Place
from spanwise.quantization.layers.experts import FullSizeForward, is_experts
from spanwise.quantization.layers.fast_paths import enable_fast_paths
from spanwise.runtime.calls import unpickled_as
from spanwise.runtime.config import RuntimeConfig
from spanwise.runtime.hooks import BlockHook, ExpertsHook, MethodHook, ModelHook, hooks_of, run_compiled
from spanwise.runtime.host_embedding import host_embeddings
from spanwise.utils.dotted_names import join, parents_of
from spanwise.utils.override import Override
from spanwise.utils.torch_internals import parse_to

# Besides `forward`, methods whose names have one of these words run the model: `generate`, `batch_chat`...
_ENTRY_WORDS = frozenset({"generate", "chat", "feature", "features", "encode"})


def device_of(place: Place) -> torch.device:
    return torch.device("cuda", place) if isinstance(place, int) else torch.device(place)


def device_in(device_map: Mapping[str, Place], name: str) -> torch.device:
    return device_of(_place(name, device_map))


def main_device_of(device_map: Mapping[str, Place]) -> torch.device:
    return device_of(next(iter(device_map.values())))


def apply_map(
    model: nn.Module,
    device_map: Mapping[str, Place],
    runtime_config: RuntimeConfig | None = None,
    record: bool = True,
    wrapper: nn.Module | None = None,
) -> None:
    """Place a model. The map must cover it, and split no block but for experts. Its first entry is the main device.

    With `record`, the map is also stored in `hf_device_map`. A `wrapper` around the model, such as PEFT's, gets the
    hooks of an entry point.
    """
    main_device = main_device_of(device_map)
    _remove_hooks(model)
    _move_tensors(model, device_map)

    blocks = find_blocks(model)
    hooks: list[MethodHook] = []
    for block in blocks:
        device = device_in(device_map, block.name)
        if device.type == "meta":  # another process has it
            continue
        output_device = main_device if block.ends_stack and device != main_device else None
        hooks += [BlockHook(module, device, output_device) for module in _callables(block.module)]
        for name in routed_experts(block):
            if (own := device_in(device_map, name)) != device:
                hooks += [ExpertsHook(module, "forward", own) for module in _callables(model.get_submodule(name))]
    above_blocks = parents_of(block.name for block in blocks)
    for module in {model, model if wrapper is None else wrapper, *map(model.get_submodule, above_blocks)}:
        hooks += [ModelHook(module, name, main_device) for name in _entry_names(module)]
    for name, embedding in host_embeddings(model, main_device).items():
        hooks.append(ModelHook(embedding, "forward", main_device))  # a program may call it by itself
        for module in {model, model if wrapper is None else wrapper, *map(model.get_submodule, parents_of([name]))}:
            if "named_parameters" not in vars(module):
                hooks.append(ParametersHook(module, "named_parameters", main_device))

    split = len(set(device_map.values())) > 1
    hooks += [MoveHook(model, name, main_device) for name in ("to", "cuda", "cpu")]
    compiling = [module for module in model.modules() if hasattr(module, "get_compiled_call")]
    hooks += [CompileHook(module, "get_compiled_call", main_device) for module in compiling]
    bound = {hook.module for hook in hooks} | set(filter(is_experts, model.modules()))
    hooks += [ReplicateHook(module, "_replicate_for_data_parallel", main_device) for module in bound]
    for hook in hooks:
        hook.config = replace(runtime_config or RuntimeConfig(), single_device=not split)
    for module in model.modules():
        if record and hasattr(module, "save_pretrained") and (module is model or hasattr(module, "generate")):
            _record_map(model, module, device_map)
    if main_device.type == "cuda" and torch.cuda.device_count() > 1:
        weakref.finalize(model, safe_copies.hold())
    if _brings_code(model):
        weakref.finalize(model, own_code_support.hold())
        reroute_kernels(model)


def _brings_code(model: nn.Module) -> bool:
    """Whether the model needs `own_code_support`: it has such code, or something has imported an attention package."""
    from_transformers = any(hasattr(module, "save_pretrained") for module in model.modules())
    return any(package in sys.modules for package in PACKAGES) or (from_transformers and bool(own_namespaces(model)))


class MoveHook(MethodHook):
    """Around `to`, `cuda` and `cpu`. On a split model `.cuda()` does nothing; any other move places the model anew."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
        model, split = self.module, not self.config.single_device
        device, dtype = parse_to(*args, **kwargs)[:2] if self.__name__ == "to" else (torch.device(self.__name__), None)
        if self.__name__ == "cuda" and (named := args[0] if args else kwargs.get("device")) is not None:
            device = device_of(named)
        if split and device in (torch.device("cuda"), self.device):
            return model.to(dtype) if dtype else model
        self.__wrapped__(*args, **kwargs)
        if device is not None:
            place_where_it_is(model, self.config)
        return model


def place_where_it_is(model: nn.Module, runtime_config: RuntimeConfig) -> None:
    """Install the hooks for a model that has been moved whole to one device."""
    device = next((tensor.device for _, tensor in named_tensors(model)), torch.device("cpu"))
    if device.type in ("cpu", "cuda"):
        place: Place = device.index if device.type == "cuda" else "cpu"
        apply_map(model, {"": place}, runtime_config, record=hasattr(model, "hf_device_map"))
        for note in () if runtime_config.enforce_eager else enable_fast_paths(model):
            logging.getLogger("spanwise").warning("%s", note)
    else:
        _remove_hooks(model)


class ParametersHook(MethodHook):
    """Around `named_parameters`, above an embedding that is in host memory. A parameter on the main device comes first.

    transformers takes a model's `device` and `dtype` from its first parameter, and so do many programs.
    """

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, nn.Parameter]]:
        named, passed = self.__wrapped__(*args, **kwargs), []
        for name, parameter in named:
            passed.append((name, parameter))
            if (parameter.device, parameter.dtype) == (self.device, passed[0][1].dtype):
                yield passed.pop()
                break
        yield from passed
        yield from named


class CompileHook(MethodHook):
    """Around `get_compiled_call`, with which `generate()` compiles its decode steps for a static cache."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        if not self.config.single_device:  # a CUDA graph can't hold a copy through the host
            return self.module
        return partial(run_compiled, self.__wrapped__(*args, **kwargs))


class ReplicateHook(MethodHook):
    """Around the shallow copy that `nn.DataParallel` makes of a module. Its hooks would run the original's weights."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
        replica = self.__wrapped__(*args, **kwargs)
        methods = vars(replica)
        for name, method in list(methods.items()):
            while isinstance(method, MethodHook | FullSizeForward):
                method = methods[name] = method.replaced
                if method is None:
                    del methods[name]
            method = method.function if isinstance(method, Override) else method
            if isinstance(method, partial) and method.args and method.args[0] is self.module:  # packed experts' forward
                methods[name] = partial(method.func, replica, *method.args[1:], **method.keywords)
        return replica


def _record_map(model: nn.Module, part: nn.Module, device_map: Mapping[str, Place]) -> None:
    """Set `hf_device_map`, which transformers reads to lay out caches, and to know that it mustn't move the model."""
    path = next(name for name, module in model.named_modules() if module is part)
    prefix = f"{path}." if path else ""
    inside = {name.removeprefix(prefix): place for name, place in device_map.items() if name.startswith(prefix)}
    vars(part)["hf_device_map"] = inside or {"": _place(path, device_map)}


def _remove_hooks(model: nn.Module) -> None:
    """Remove the hooks of an earlier placement, Spanwise's or accelerate's."""
    for module in model.modules():
        for hook in hooks_of(module):
            hook.remove()
        if hasattr(module, "_hf_hook"):
            from accelerate.hooks import remove_hook_from_module

            remove_hook_from_module(module)
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward


def _move_tensors(model: nn.Module, device_map: Mapping[str, Place]) -> None:
    """Move each tensor that isn't in its place yet. A tied one stays tied, on the device of its first owner."""
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for path, module in model.named_modules():
        for table in (module._parameters, module._buffers, vars(module)):
            for name, tensor in list(table.items()):
                if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
                    continue
                place = place_of(join(path, name), device_map)
                if tensor not in moved:
                    scalar = table is vars(module) and tensor.dim() == 0
                    moved[tensor] = tensor if scalar or place is None else _moved(tensor, device_of(place))
                table[name] = moved[tensor]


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


_Move, _Uncompiled = map(unpickled_as, (MoveHook, CompileHook))  # as release 0.1.0 pickled them
