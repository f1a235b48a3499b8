import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EACH_KERNEL = pytest.mark.parametrize(
    ("script", "matches"), [("packed_checks.py", "6 match\n"), ("paged_checks.py", "7 match\n")]
)


def check(tmp_path, script, *arguments, **variables):
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(tmp_path)} | variables
    command = [sys.executable, here / script, *arguments]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    return run.stdout


@EACH_KERNEL
def test_it_matches_the_plain_path_in_the_interpreter(tmp_path, script, matches):
    assert check(tmp_path, script, "compare", "cpu", TRITON_INTERPRET="1") == matches


@pytest.mark.gpu
@EACH_KERNEL
def test_it_matches_the_plain_path_on_the_card(tmp_path, script, matches):
    assert check(tmp_path, script, "compare", "cuda") == matches


@pytest.mark.parametrize("capability", ["86", "90", "120"])  # 80 and 89 get the instructions that 86 does
def test_it_compiles(tmp_path, capability):
    assert check(tmp_path, "packed_checks.py", "compile", capability) == "6 compile\n"
    assert check(tmp_path, "paged_checks.py", "compile", capability) == "it compiles\n"
