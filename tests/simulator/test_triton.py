import pytest

import tiny

SCRIPT = """
import torch, triton, triton.language as tl

@triton.jit
def double(pointer):
    places = pointer + tl.arange(0, 4)
    tl.store(places, tl.load(places) * 2)

values = torch.arange(8.0, device="cuda:1")[2:6]
double[(1,)](values)
print(values.tolist())
"""


@pytest.mark.slow
def test_a_triton_kernel_runs_in_the_interpreter(tmp_path):
    (tmp_path / "kernel.py").write_text(SCRIPT)
    run = tiny.spanwise_command("run", "--simulate", "2xT4", tmp_path / "kernel.py")
    assert run.stdout == "[4.0, 6.0, 8.0, 10.0]\n", run.stderr
