"""Keeps Spanwise's hooks and accelerate's out of each other's way, for libraries that read or add accelerate's."""

from collections.abc import Mapping

from accelerate.hooks import AlignDevicesHook, ModelHook, remove_hook_from_module
from torch import nn

from spanwise.planning.blocks import place_of
from spanwise.planning.plan import Place
from spanwise.runtime.hooks import hooks_of
from spanwise.runtime.placement import device_of, main_device_of


def has_accelerate_hooks(model: nn.Module) -> bool:
    return any(hasattr(module, "_hf_hook") for module in model.modules())


def describe_placement(model: nn.Module, device_map: Mapping[str, Place]) -> None:
    """Give the modules of a split model the `_hf_hook` in which libraries look up a module's device.

    It has the attributes of the hook that accelerate would have attached, but is never run. It isn't of that hook's
    class, which diffusers takes to mean that the weights are offloaded.
    """
    if len(set(device_map.values())) < 2:
        return
    for name, module in model.named_modules():
        if not hasattr(module, "_hf_hook") and (name in device_map or next(module.parameters(), None) is not None):
            place = place_of(name, device_map)
            device = main_device_of(device_map) if place is None or module is model else device_of(place)
            hook = vars(module)["_hf_hook"] = ModelHook()
            vars(hook).update(vars(AlignDevicesHook(device, io_same_device=module is model)))


def hand_over(model: nn.Module) -> None:
    """Remove Spanwise's hooks from a model that accelerate is about to take over. They would undo its moves."""
    if not any(map(hooks_of, model.modules())):
        return
    for module in model.modules():
        remove_hook_from_module(module)  # first, since it would put back the hook of ours that it wraps
        for hook in hooks_of(module):
            hook.remove()
