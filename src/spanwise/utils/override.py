"""The one way to replace a method of a single object. A change to a whole library is declared in `patches`."""

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any


class Override:
    """Stands in for one method of one object, usually an `nn.Module`, until `remove()` or the end of a `with` block.

    Overrides stack, and can be removed in any order. The object can be copied and pickled if `function` can.
    """

    def __init__(self, module: Any, name: str, function: Callable[..., Any] | None = None) -> None:
        """A subclass may define `__call__` instead of giving a `function`."""
        self.module, self.__name__, self.function = module, name, function
        self.replaced = vars(module).get(name)  # an earlier override, or another library's replacement
        vars(module)[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.function or self.__wrapped__)(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original method. `generate()` reads its signature through this."""
        return self.replaced or getattr(type(self.module), self.__name__).__get__(self.module)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads a method's arguments from this."""
        return self.__wrapped__.__code__

    def sink(self) -> None:
        """Move the outermost override beneath the others, so that they run around it."""
        if others := list(_stack(self.replaced)):
            vars(self.module)[self.__name__] = others[0]
            self.replaced, others[-1].replaced = others[-1].replaced, self

    def remove(self) -> None:
        methods, name = vars(self.module), self.__name__
        if outer := next((each for each in _stack(methods.get(name)) if each.replaced is self), None):
            outer.replaced = self.replaced
        elif self.replaced:
            methods[name] = self.replaced
        else:
            methods.pop(name, None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.remove()


def overrides_of(module: Any) -> list[Override]:
    """Of all its methods, the outermost first."""
    return [override for value in vars(module).values() for override in _stack(value)]


def _stack(method: Any) -> Iterator[Override]:
    while isinstance(method, Override):
        yield method
        method = method.replaced
