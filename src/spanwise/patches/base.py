"""The two kinds of process-wide patch."""

import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar


class Patch:
    """A patch that takes arguments, and is applied anew by each `with patch.applied(...)` block."""

    def __init__(self, implementation: str) -> None:
        """`implementation` is a context manager in this package, named as "module:function"."""
        self._implementation = f"{__package__}.{implementation}"

    def applied(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        return pkgutil.resolve_name(self._implementation)(*args, **kwargs)


class SharedPatch:
    """A patch that is applied once, and stays for as long as anyone holds it."""

    _instances: ClassVar[list["SharedPatch"]] = []

    def __init__(self, implementation: str) -> None:
        self._patch = Patch(implementation)
        self._undo: ExitStack | None = None  # None while it isn't applied
        self._holds: set[object] = set()
        self._lock = threading.RLock()  # the garbage collector can release a hold in the middle of taking one
        SharedPatch._instances.append(self)

    def hold(self) -> Callable[[], None]:
        """Apply the patch if it isn't applied, and return the function that releases this hold.

        If applying it fails, no hold is taken, and the next call tries again.
        """
        token = object()
        with self._lock:
            self._holds.add(token)
            try:
                if self._undo is None:
                    self._undo = ExitStack()
                    self._undo.enter_context(self._patch.applied())
            except BaseException:
                self._undo = None
                self._holds.remove(token)
                raise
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
            if self._undo and not self._holds:
                undo, self._undo = self._undo, None
                undo.close()

    @classmethod
    @contextmanager
    def scope(cls) -> Iterator[None]:
        """Release, at the end of the block, every hold on any shared patch that was taken inside it."""
        before = {token for patch in cls._instances for token in patch._holds}
        try:
            yield
        finally:
            for patch in reversed(cls._instances):
                patch._release(patch._holds - before)
