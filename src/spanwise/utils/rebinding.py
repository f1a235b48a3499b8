"""Runs a function's own code with other globals, and leaves its module as it is for every other caller."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

Substitute = Callable[[str, Any], Any]  # from a global's name and its present value, to what the code gets


def with_globals(function: Any, substitute: Substitute) -> Any:
    """A copy whose every read of a global goes through `substitute`, such as the `get` of a dict of replacements.

    The decorators that `functools.wraps` has marked are copied around it. If one of them doesn't hold the function in
    its closure, the copy is like the original.
    """
    if not isinstance(function, FunctionType):
        return function
    namespace, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        copied = CellType(with_globals(inner, substitute))
        cells = cells and tuple(
            copied if cell != CellType() and cell.cell_contents is inner else cell for cell in cells
        )
    else:
        namespace = _Globals(namespace, substitute)
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any], substitute: Substitute) -> None:
        """Imports and warnings read the module's own dunder names without `__missing__`."""
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self._real, self._substitute = real, substitute

    def __missing__(self, name: str) -> Any:
        return self._substitute(name, self._real[name])
