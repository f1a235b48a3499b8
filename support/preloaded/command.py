"""`python -m spanwise`, with preloaded children. The command's own process starts as a user's does."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    from support import preloaded

    preloaded.install()
    sys.path[0] = str(Path.cwd())
    runpy.run_module("spanwise", run_name="__main__", alter_sys=True)
