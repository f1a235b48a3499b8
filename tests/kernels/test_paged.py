"""The three kernels of paged attention: their results, what they read, and what the compilers make of them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from paged_checks import CASES, REAL_HEADS, call_of, examples, for_decode, long_row

import spanwise
from spanwise.kernels.paged import cpu_kernel, cuda_kernel
from spanwise.kernels.paged.op import plain
from spanwise.kernels.paged.ranked import CPU, CUDA_C, TRITON
from support import sass

DTYPES = (torch.float16, torch.float32, torch.bfloat16)
EACH_CASE = pytest.mark.parametrize(("case", "dtype"), list(zip(CASES, DTYPES * 3, strict=False)))
EACH_KERNEL = pytest.mark.parametrize("kernel", [TRITON, CUDA_C, CPU], ids=lambda kernel: kernel.name)


def results(kernel, calls):
    if kernel is CPU:
        return [kernel.run(call) for call in calls]
    with spanwise.simulate("A40" if kernel is TRITON else "T4", real_kernels=True):
        return [kernel.run(call.to("cuda")).cpu() for call in calls]


def check(kernel, calls):
    for call, actual in zip(calls, results(kernel, calls), strict=True):
        expected = plain(call)
        tolerance = max(2 * torch.finfo(actual.dtype).eps, 2e-5) * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@EACH_CASE
@EACH_KERNEL
def test_it_matches_the_plain_path(kernel, case, dtype):
    first, narrow, unsplit, *_ = examples(dtype, 122, **for_decode(case) if kernel is CUDA_C else case)
    check(kernel, [first, narrow, *[unsplit] * (kernel is not TRITON or case is CASES[2])])  # the interpreter is slow


@EACH_KERNEL
def test_many_splits_of_which_some_are_empty(kernel):
    """As in a graph, whose width is the whole context."""
    call = long_row(torch.bfloat16, "cpu", 1200, **CASES[2])._replace(window=0, width=2048)
    assert call.grid(16)[2] == 32
    check(kernel, [call])


@EACH_KERNEL
def test_a_nan_shows_in_its_own_row_and_unused_entries_are_never_read(kernel):
    call = long_row(torch.bfloat16, "cpu", 208, **CASES[2])._replace(window=0)
    tables, starts = call.tables[:, :12].view(2, 6), torch.tensor([70, 70])
    call = call._replace(query=call.query.repeat(2, 1, 1, 1), tables=tables, starts=starts, width=128)
    for pages in (call.keys, call.values):
        pages[tables[0, 4], 10:] = pages[tables[0, 5]] = torch.nan
    call.keys[tables[1, 4], 0] = torch.nan
    [(first, second)] = results(kernel, [call])
    assert first.isfinite().all()
    assert second.isnan().all()


@pytest.mark.parametrize("instructions", ["avx2", "default"])
def test_the_cpus_kernel_with_narrower_vectors_and_more_threads(instructions, monkeypatch):
    if instructions == "avx2" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("this processor has no AVX2")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", instructions)
    monkeypatch.setattr(cpu_kernel, "_library", cpu_kernel._library.__wrapped__)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for case, dtype in zip(CASES, DTYPES * 3, strict=False):
        check(CPU, examples(dtype, 250, **case))


def test_before_ampere_each_key_is_read_once_for_all_its_heads_and_drafts():
    with spanwise.simulate("T4") as rig:
        call = long_row(torch.bfloat16, "cuda", 512, **CASES[2])._replace(window=0)
        rig.start_roofline()
        CUDA_C.run(call)
        assert (rig.loads["attend", "keys"], rig.loads["attend", "values"]) == (call.keys.nbytes, call.values.nbytes)


@pytest.mark.parametrize("model", REAL_HEADS)
def test_one_long_sequence_fills_the_largest_card(model):
    case, multiprocessors = REAL_HEADS[model], 188
    call = call_of(torch.bfloat16, **case)._replace(width=case.get("window", 100_000))
    for kernel in (TRITON, CUDA_C):
        tiles, key_heads, splits = call.grid(kernel.tile_queries(call))
        assert tiles == 1
        assert key_heads * splits >= multiprocessors


@pytest.mark.slow
def test_triton_spills_nothing():
    """In a process of its own, since a simulation makes Triton interpret the kernels that are imported in it."""
    script = Path(__file__).with_name("paged_checks.py")
    environment = os.environ | {"PYTHONPATH": str(script.parents[2]), "TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout.count(" 0 bytes spilled")) == (0, 6), run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("model", "variant"), [("llama-70b", {"is_8bit": True}), ("gemma4-31b, full", {"count": 4})])
def test_cuda_c_spills_nothing(model, variant):
    attend = cuda_kernel.kernel_for(call_of(torch.float16, **REAL_HEADS[model], **variant))
    assert sass.compiled(attend, (7, 5)).spilled == 0
