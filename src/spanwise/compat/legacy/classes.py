"""Finding the classes that a model brings, and wrapping their methods."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from spanwise.patching import patched

_LIBRARIES = ("transformers", "torch", "bitsandbytes", "peft", "timm", "accelerate", "builtins")
_adapted: WeakSet[type] = WeakSet()


def is_foreign(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in _LIBRARIES


def extends_a_native_model(cls: type) -> bool:
    return any(base.__module__.startswith("transformers.models.") for base in cls.__mro__)


def source_mentions(cls: type, word: str) -> bool:
    with suppress(OSError, TypeError, KeyError):
        return word in inspect.getsource(sys.modules[cls.__module__])
    return False


@contextmanager
def adapted_subclasses(base: Any, adapt: Callable[[Any], None]) -> Iterator[None]:
    """Call `adapt` once on each foreign subclass of `base`, whether it exists already or is defined in the block."""

    def visit(cls: Any) -> None:
        if is_foreign(cls) and cls not in _adapted:
            _adapted.add(cls)
            adapt(cls)
        for subclass in cls.__subclasses__():
            visit(subclass)

    own = vars(base).get("__init_subclass__")

    def on_subclass(cls: type, *args: Any, **kwargs: Any) -> None:
        (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(*args, **kwargs)
        visit(cls)

    visit(base)
    with patched(base, __init_subclass__=classmethod(on_subclass)):
        yield


def around(cls: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates `wrapper(method, self, ...)`, and puts it in the place of that method on `cls`."""

    def install(wrapper: Callable[..., Any]) -> None:
        found = inspect.getattr_static(cls, name)

        @functools.wraps(getattr(cls, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper(found.__get__(self, type(self)), self, *args, **kwargs)

        setattr(cls, name, method)

    return install


def accepted(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `kwargs` that the function takes."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in kwargs.items() if takes_any or name in parameters}
