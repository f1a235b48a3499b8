"""Starts the simulator and the protection inside a program that `spanwise run` has launched.

Both wait for the program's own imports, because it may set CUDA_VISIBLE_DEVICES first, or never need torch.
"""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from spanwise.patches import after_import, after_traceback, no_peer_access, repair_script_ops, safe_copies
from spanwise.simulator.config import SimulatorConfig

OVERRIDES = "SPANWISE_RUN"  # the variable that has the load options as JSON. It is absent under --unprotected

_until_exit = ExitStack()  # never closed: the program's threads may use the GPUs until the process ends
_protecting = False


def install_hooks() -> None:
    """Spanwise's own child processes get none: one tests the links, and would pass any if its copies were rerouted."""
    if Path(*sys.orig_argv[1:2]).parts[-3:] == ("spanwise", "child", "__main__.py"):
        return
    _until_exit.enter_context(after_import.applied("torch", _on_torch))
    if OVERRIDES in os.environ:
        _until_exit.enter_context(after_traceback.applied(_explain))
        for module in ("transformers", "accelerate"):
            _until_exit.enter_context(after_import.applied(module, _on_transformers))


def _explain(error: BaseException) -> None:
    import traceback

    from spanwise.diagnostics.logs import explain_under_run
    from spanwise.findings import SpanwiseError

    if isinstance(error, Exception) and not isinstance(error, SpanwiseError):  # which has explained itself
        for finding in explain_under_run("".join(traceback.format_exception(error))):
            print(f"\nspanwise: {finding}", file=sys.stderr)


def _on_torch() -> None:
    if simulation := SimulatorConfig.inherited():
        from spanwise.simulator.session import running

        _until_exit.enter_context(running(simulation))
    if OVERRIDES in os.environ:
        for patch in (safe_copies, repair_script_ops, no_peer_access):
            patch.hold()


def _on_transformers() -> None:
    global _protecting
    if not _protecting:  # importing the protection imports both libraries, which leads back here
        _protecting = True
        from spanwise.autopatch.protection import protected

        _until_exit.enter_context(protected(json.loads(os.environ[OVERRIDES])))
