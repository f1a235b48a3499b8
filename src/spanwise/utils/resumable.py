"""Runs code that can't be a generator from one of its pauses to the next."""

import contextvars
import threading
from collections.abc import Callable


class Resumable:
    """`work(pause)` has a thread of its own, which runs only during `resume`. If that is interrupted, `close` it."""

    def __init__(self, work: Callable[[Callable[[], None]], None]) -> None:
        self._turn = threading.Condition()
        self._runs = self._is_closed = self._has_ended = False
        self._errors: list[BaseException] = []
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._run, work), daemon=True)
        self._thread.start()

    def resume(self) -> None:
        """Run it to its next pause or its end, and raise what it raises."""
        with self._turn:
            self._runs = True
            self._turn.notify()
            self._turn.wait_for(lambda: self._has_ended or not self._runs)
        if self._errors:
            raise self._errors.pop()  # kept here, it would be in a cycle with the frames of the work

    def close(self) -> None:
        """Raise `GeneratorExit` at its pause, as a generator's `close` does, and wait for its thread to end."""
        with self._turn:
            self._is_closed = True
            self._turn.notify()
        if self._thread is not threading.current_thread():  # the garbage collector may call this in any
            self._thread.join()
        self._errors.clear()

    def _run(self, work: Callable[[Callable[[], None]], None]) -> None:
        try:
            self._wait_for_turn()
            work(self._pause)
        except BaseException as error:
            self._errors.append(error)
        with self._turn:
            self._has_ended = True
            self._turn.notify()

    def _pause(self) -> None:
        with self._turn:
            self._runs = False
            self._turn.notify()
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        with self._turn:
            self._turn.wait_for(lambda: self._runs or self._is_closed)
        if self._is_closed:
            raise GeneratorExit
