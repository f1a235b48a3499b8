"""Lets a model that launches Triton kernels be traced on fake tensors."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from spanwise.utils.nested import leaves
from spanwise.utils.scoped import patched

_LAUNCHERS = {"jit": "JITFunction", "interpreter": "InterpretedFunction", "autotuner": "Autotuner"}


@contextmanager
def skipping_fake_tensors() -> Iterator[None]:
    """A Triton kernel only writes into tensors that its caller has made, so skipping it changes no shape."""
    with ExitStack() as stack:
        for module, name in _LAUNCHERS.items():
            if launcher := getattr(sys.modules.get(f"triton.runtime.{module}"), name, None):
                stack.enter_context(patched(launcher, run=_unless_fake(launcher.run)))
        yield


def _unless_fake(run: Callable[..., Any]) -> Callable[..., Any]:
    def launch(*args: Any, **kwargs: Any) -> Any:
        return None if any(tensor.is_meta for tensor in leaves((args, kwargs))) else run(*args, **kwargs)

    return launch
