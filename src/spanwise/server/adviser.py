"""Asks a child process about the GPUs and for plans, so that the server needs no torch and runs no model's code."""

import threading
from typing import Any

from spanwise.children import Child
from spanwise.engine.templates import Template
from spanwise.findings import SpanwiseError, refusal
from spanwise.options import Options

PATIENCE = 180.0  # seconds for one answer


class Adviser:
    def __init__(self, debug: bool) -> None:
        self._debug = debug
        self._child: Child | None = None
        self._asking = threading.Lock()

    def gpus(self) -> list[dict[str, Any]]:
        return self._ask("gpus")

    def plan(self, model: str, options: Options, template: Template | None) -> dict[str, Any]:
        return self._ask("plan", model, options, template)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()

    def _ask(self, *question: Any) -> Any:
        with self._asking:
            child = self._child = self._child or Child("spanwise.server.advice:serve", self._debug)
            child.send(question)
            try:
                answer = child.receive(PATIENCE)
            except (TimeoutError, EOFError) as error:
                self.close()
                what = "crashed" if isinstance(error, EOFError) else f"gave no answer in {PATIENCE:g} seconds"
                raise refusal("worker-died", f"the process that plans {what}.", "spanwise doctor may say why") from None
        if isinstance(answer, SpanwiseError):
            raise answer
        return answer
