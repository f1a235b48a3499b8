"""`spanwise run` puts this folder on PYTHONPATH, so that every Python process of a program starts here."""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)


class _WaitsForTorch:
    """For a child that is another Python, in which Spanwise and what it depends on aren't installed."""

    def find_spec(self, name: str, *_: object) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_protect(torch: Any) -> None:
                execute(torch)
                _protect_copies(torch)

            spec.loader.exec_module = execute_then_protect
        return spec


def _protect_copies(torch: Any) -> None:
    """Borrow the patch for copies, which needs only PyTorch, from the Spanwise that this file belongs to."""
    problem, fix = f"{sys.executable} can't import Spanwise", "fix: install Spanwise for that Python too"
    try:
        spec: Any = importlib.util.spec_from_file_location("spanwise", os.path.abspath(f"{_HERE}/../../__init__.py"))  # noqa: PTH100
        sys.modules["spanwise"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["spanwise"])
        from spanwise.patches import no_peer_access, safe_copies

        safe_copies.hold()
        no_peer_access.hold()
    except Exception as error:  # that Python, or its PyTorch, is too old
        if hasattr(torch, "cuda") and torch.cuda.device_count() > 1:
            message = f"{problem}, so it would copy straight from GPU to GPU, over links that aren't tested."
            raise SystemExit(
                f"spanwise: error[peer-copy]: {message}\n  {fix}, or give it one GPU with CUDA_VISIBLE_DEVICES"
            ) from error
    print(f"spanwise: warning[package-missing]: {problem}, so its loads aren't planned or checked.", file=sys.stderr)
    print(f"  {fix}", file=sys.stderr)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
    if importlib.util.find_spec("spanwise"):  # a child may be another Python, with other packages
        from spanwise.autopatch.startup import install_hooks

        install_hooks()
    elif "SPANWISE_RUN" in os.environ:
        sys.meta_path.insert(0, _WaitsForTorch())


_start()
