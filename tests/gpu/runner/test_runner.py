"""The runner itself, on checks that need no GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpu.runner.isolation import ROOT, Isolation
from gpu.runner.journal import Check
from gpu.runner.report import as_markdown, has_passed
from spanwise.diagnostics.doctor.report import Report

CHECKS = """
import os, pytest
lost = []
def test_loses_its_context(): lost.append(1); raise RuntimeError("device-side assert")
def test_needs_a_context(): assert not lost
def test_crashes(): os._exit(3)
def test_does_not_apply(): pytest.skip("one GPU")
"""


def results_of(source, folder, patience=300):
    (folder / "test_it.py").write_text(source)
    results = {}
    isolation = Isolation([], time.monotonic() + 300, lambda check: results.update({check.id: check}), folder)
    isolation.run("test_it.py", patience, {})
    return list(results.values())


def test_a_failure_or_a_crash_hides_no_other_result(tmp_path):
    lost, after, crashed, skipped = checks = results_of(CHECKS, tmp_path)
    assert [check.outcome for check in checks] == ["failed", "passed", "failed", "skipped"]
    assert "device-side assert" in lost.details
    assert (after.remarks, crashed.remarks, skipped.remarks) == ([], ["its process ended with status 3"], ["one GPU"])


@pytest.mark.parametrize(
    ("source", "patience", "said"),
    [("import absent_package", 300, "absent_package"), ("import time; time.sleep(600)", 1, "it was stopped after")],
)
def test_a_file_that_breaks_or_hangs_is_a_failure(tmp_path, source, patience, said):
    [check] = results_of(source, tmp_path, patience)
    assert check.outcome == "failed"
    assert said in check.details + check.remarks[0]


def test_checks_that_did_not_run_are_no_pass():
    assert has_passed([Check("a", "passed"), Check("b", "skipped")])
    assert not has_passed([Check("a", "passed"), Check("b")])
    assert not has_passed([Check("a", "skipped")])


def test_a_rehearsal_s_report_is_labelled_and_has_no_times():
    checks = [Check("tests/gpu/test_engine.py::test_graphs", "failed", 12.5, details=f"{Path.home()}/model.py: wrong")]
    real, simulated = (as_markdown(Report({}), checks, 77, simulation) for simulation in (None, "H100"))
    for words in ("12.5", "77 seconds"):
        assert (words in real, words in simulated) == (True, False)
    assert ("Simulated: H100" in simulated, "Simulated" in real) == (True, False)
    assert "~/model.py: wrong" in real


def test_a_kernel_s_time_is_reported_against_its_roofline(tmp_path):
    source = """
def test_kernel(record_property):
    record_property("timing", ["real", 20e-6, 25e-6])
    record_property("timing", ["simulated", 20e-6, None])
"""
    report = as_markdown(Report({}), results_of(source, tmp_path), 1, None)
    assert "| real | 20.0 | 25.0 | 1.25 |" in report
    assert "| simulated | 20.0 | not timed | - |" in report


@pytest.mark.slow
def test_with_no_gpu_it_fails(tmp_path):
    variables = {"CUDA_VISIBLE_DEVICES": "", "OUT": str(tmp_path)}
    command = [sys.executable, "-m", "gpu.runner"]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert run.returncode == 1
    assert "sees no GPU" in run.stderr
