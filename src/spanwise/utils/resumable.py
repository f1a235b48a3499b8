"""Runs code that can't be a generator from one of its pauses to the next."""

import contextvars
import threading
from collections.abc import Callable


class Resumable:
    """`work(pause)` has a thread of its own, which runs only during `resume`."""

    def __init__(self, work: Callable[[Callable[[], None]], None]) -> None:
        self._turn, self._runs, self._has_ended = threading.Condition(), False, False
        self._error: BaseException | None = None
        threading.Thread(target=contextvars.copy_context().run, args=(self._run, work), daemon=True).start()

    def resume(self) -> bool:
        """Returns whether it has paused again, and not ended. Raises what it has raised."""
        with self._turn:
            self._runs = not self._has_ended
            self._turn.notify()
            self._turn.wait_for(lambda: not self._runs)
        if self._error:
            raise self._error
        return not self._has_ended

    def _run(self, work: Callable[[Callable[[], None]], None]) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._runs)
        try:
            work(self._pause)
        except BaseException as error:
            self._error = error
        with self._turn:
            self._runs, self._has_ended = False, True
            self._turn.notify()

    def _pause(self) -> None:
        with self._turn:
            self._runs = False
            self._turn.notify()
            self._turn.wait_for(lambda: self._runs)
