"""`spanwise run` puts this folder on PYTHONPATH, so that every Python process of a program starts here."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
    if importlib.util.find_spec("spanwise"):  # a child may be another Python, with other packages
        from spanwise.autopatch.startup import install_hooks

        install_hooks()


_start()
