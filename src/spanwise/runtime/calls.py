"""Lets a placed model that release 0.1.0 pickled whole be loaded: it names classes in this module and `placement`."""

from typing import Any

from spanwise.runtime.config import RuntimeConfig
from spanwise.runtime.hooks import BlockHook, ModelHook

_RENAMED = {
    "clean": "runs_unguarded",
    "compiles": "single_device",
    "conduct": "config",
    "dtype": "input_dtype",
    "links": "direct_links",
    "own": "replaced",
    "send_to": "output_device",
}


def unpickled_as(current: type) -> type:
    """A class whose instances become instances of `current` as they are unpickled."""

    def upgrade(self: Any, state: dict[str, Any]) -> None:
        vars(self).update({_RENAMED.get(name, name): value for name, value in state.items()})
        object.__setattr__(self, "__class__", current)

    return type(current.__name__, (current,), {"__setstate__": upgrade})


Conduct, Entry, BlockCall = map(unpickled_as, (RuntimeConfig, ModelHook, BlockHook))
