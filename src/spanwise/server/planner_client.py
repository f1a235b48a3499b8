"""Gets plans and the state of the GPUs from a child process, so that the server needs no torch and runs no model's
code.
"""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from spanwise.engine.config import EngineConfig
from spanwise.findings import SpanwiseError, refusal
from spanwise.planning.plan import Place
from spanwise.utils.subprocesses import ChildProcess, Start, spawn

TIMEOUT = 180.0  # seconds for one answer
_WORKER = "spanwise.server.planner_worker:main"


class PlannerClient:
    def __init__(self, debug: bool, start: Start = spawn) -> None:
        self._debug, self._start = debug, start
        self._child: ChildProcess | None = None
        self._lock = threading.Lock()

    def gpus(self) -> list[dict[str, Any]]:
        return self._ask("gpus")

    def plan(self, config: EngineConfig, room: Mapping[Place, int], with_remedies: bool) -> dict[str, Any]:
        """`room` has the bytes that the plan may use on the host and on each GPU, whatever is free there now."""
        return self._ask("plan", config, room, with_remedies)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def _ask(self, *query: Any) -> Any:
        with self._lock:
            try:
                answer = self._answer(query)
            except (TimeoutError, EOFError) as error:
                self.close()
                what = "crashed" if isinstance(error, EOFError) else f"gave no answer in {TIMEOUT:g} seconds"
                raise refusal("worker-died", f"the process that plans {what}.", "spanwise doctor may say why") from None
        if isinstance(answer, SpanwiseError):
            raise answer
        return answer

    def _answer(self, query: tuple[Any, ...]) -> Any:
        """A child may have been killed since its last answer, so only the death of a new one is an error."""
        if child := self._child:
            child.send(query)
            with suppress(EOFError):
                return child.receive(TIMEOUT)
            self.close()
        child = self._child = ChildProcess(_WORKER, self._debug, start=self._start)
        child.send(query)
        return child.receive(TIMEOUT)
