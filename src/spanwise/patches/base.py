"""A process-wide change to another library, and who holds it."""

import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar


class Patch:
    """One that takes arguments is `applied` for a block. Any other is shared, and stays for as long as it is `held`."""

    _instances: ClassVar[list["Patch"]] = []

    def __init__(self, implementation: str) -> None:
        """`implementation` is a context manager in this package, named as "module:function"."""
        self._implementation = f"{__package__}.{implementation}"
        self._undo: ExitStack | None = None  # None while it isn't applied
        self._holds: set[object] = set()
        self._lock = threading.RLock()  # the garbage collector can release a hold in the middle of taking one
        Patch._instances.append(self)

    def applied(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        return pkgutil.resolve_name(self._implementation)(*args, **kwargs)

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
                    self._undo.enter_context(self.applied())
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
        """Release, at the end of the block, every hold on any patch that was taken inside it."""
        before = {token for patch in cls._instances for token in patch._holds}
        try:
            yield
        finally:
            for patch in reversed(cls._instances):
                patch._release(patch._holds - before)
