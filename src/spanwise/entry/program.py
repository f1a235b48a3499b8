"""Switches the simulator and the protection on inside a program that `spanwise run` has started.

Both wait for the program's own imports, because it may set CUDA_VISIBLE_DEVICES first, or never need torch.
"""

import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from spanwise.scripts.on_import import after_import
from spanwise.simulator.setup import Setup

OVERRIDES = "SPANWISE_RUN"  # the options as JSON. Absent under --unprotected

_for_good = ExitStack()  # never closed: the program's threads may use the GPUs until the process ends
_begun: list[bool] = []


def watch() -> None:
    after_import("torch", _with_torch)
    if OVERRIDES in os.environ:
        sys.excepthook = partial(_explain_after, sys.excepthook)
        for module in ("transformers", "accelerate"):
            after_import(module, _with_transformers)


def _explain_after(report: Callable[..., Any], kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """The usual traceback, then its likely causes."""
    import traceback

    from spanwise.findings import SpanwiseError
    from spanwise.logs import explain

    report(kind, error, trace)
    if isinstance(error, Exception) and not isinstance(error, SpanwiseError):  # which has explained itself
        for finding in explain("".join(traceback.format_exception(error))):
            print(f"\nspanwise: {finding}", file=sys.stderr)


def _with_torch() -> None:
    if setup := Setup.inherited():
        from spanwise.simulator.session import running

        _for_good.enter_context(running(setup))
    if OVERRIDES in os.environ:
        from spanwise.runtime.routes import safe_copies

        safe_copies.hold()


def _with_transformers() -> None:
    if not _begun:  # importing the protection imports both libraries, which leads back here
        _begun.append(True)
        from spanwise.scripts.protection import protected

        _for_good.enter_context(protected(json.loads(os.environ[OVERRIDES])))
