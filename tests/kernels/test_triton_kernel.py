"""The machine code of the Triton kernel for packed products. Compiling has a process of its own, with a fresh cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_it_spills_nothing_and_takes_4_instructions_a_weight(tmp_path):
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), str(here.parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, here / "packed_checks.py", "compile"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout) == (0, "it compiles\n"), run.stderr
