"""Temporary changes to other libraries."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

Value = TypeVar("Value")
_ABSENT = object()


@contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of a module or class, then put back exactly what it held itself."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class SharedPatch:
    """A process-wide patch that is in force for as long as anyone holds it."""

    instances: ClassVar[list["SharedPatch"]] = []

    def __init__(self, apply: Callable[[], AbstractContextManager[Any]]) -> None:
        self._apply = apply
        self._undo = ExitStack()
        self._holds: set[object] = set()
        self._lock = threading.RLock()  # the garbage collector can release a hold in the middle of taking one
        SharedPatch.instances.append(self)

    def hold(self) -> Callable[[], None]:
        """Apply the patch if it isn't applied, and return the function that gives this hold up."""
        token = object()
        with self._lock:
            self._holds.add(token)
            if len(self._holds) == 1:
                self._undo.enter_context(self._apply())
        return lambda: self._release({token})

    @contextmanager
    def held(self) -> Iterator[None]:
        release = self.hold()
        try:
            yield
        finally:
            release()

    def _release(self, tokens: set[object]) -> None:
        with self._lock:
            self._holds -= tokens
            if not self._holds:
                self._undo.close()

    @classmethod
    @contextmanager
    def scope(cls) -> Iterator[None]:
        """Holds on any shared patch that are taken inside this block end with it."""
        before = {token for patch in cls.instances for token in patch._holds}
        try:
            yield
        finally:
            for patch in reversed(cls.instances):
                patch._release(patch._holds - before)
