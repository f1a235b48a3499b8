"""Runs the doctor's checks in order: the software, each GPU, then each link."""

import os
from collections.abc import Callable, Container
from contextlib import closing
from dataclasses import replace
from itertools import permutations

from spanwise.diagnostics.doctor.findings import gpu_findings, import_finding, link_findings
from spanwise.diagnostics.doctor.report import GpuReport, Report
from spanwise.findings import Finding, by_severity
from spanwise.hardware.check_runner import CheckFailure, CheckRunner
from spanwise.hardware.links import RISK, Link, probe_links

PACKAGES = ("flash_attn", "xformers", "bitsandbytes")


def diagnose(
    test_links: bool, announce: Callable[[str], None], only: Container[int] | None = None, include_busy: bool = False
) -> Report:
    """`announce` is given a warning before any link is tested.

    GPUs that aren't among `only` are not touched. Nor, without `include_busy`, are those that other programs use.
    """
    with closing(CheckRunner()) as runner:
        report = runner.run(f"{__package__}.software:survey", os.getpid())
        if isinstance(report, CheckFailure):
            failure = Finding("driver-mismatch", f"PyTorch can't describe the GPUs: {report.reason}", "try nvidia-smi")
            return Report({}, findings=(failure,))
        findings, software, importable = list(report.findings), dict(report.software), []
        for package in PACKAGES:
            version = runner.run(f"{__package__}.software:import_package", package)
            software[package] = "fails to import" if isinstance(version, CheckFailure) else version or "not installed"
            if isinstance(version, CheckFailure):
                findings.append(import_finding(package, version.reason))
            elif version:
                importable.append(package)
        gpus = [
            replace(gpu, left_out=True) if gpu.in_use and not include_busy else _check(runner, gpu, importable)
            for gpu in report.gpus
            if only is None or gpu.index in only
        ]

        usable = {gpu.index for gpu in gpus if gpu.checks.get("host copies") == "ok"}
        pairs = list(permutations((gpu.index for gpu in gpus), 2))
        if wanted := [pair for pair in pairs if test_links and usable.issuperset(pair)]:
            announce(RISK)
        tested = {(link.source, link.target): link for link in probe_links(runner, wanted)}
    busy = {gpu.index for gpu in gpus if gpu.left_out}

    def why_not(pair: tuple[int, int]) -> str:
        if not test_links:
            return "that was skipped"
        return "one of the GPUs is in use" if busy.intersection(pair) else "one of the GPUs can't be used"

    links = [tested.get(pair) or Link(*pair, "untested", why_not(pair)) for pair in pairs]
    findings += link_findings(links, gpus)
    findings += (finding for gpu in gpus for finding in gpu_findings(gpu, "flash_attn" in importable))
    return Report(software, tuple(gpus), tuple(links), by_severity(findings))


def _check(runner: CheckRunner, gpu: GpuReport, packages: list[str]) -> GpuReport:
    checks = {}
    for name in runner.run(f"{__package__}.gpu_checks:check_names", packages) if gpu.has_kernels else ():
        outcome = runner.run(f"{__package__}.gpu_checks:check_gpu", gpu.index, name)
        checks[name] = outcome.reason if isinstance(outcome, CheckFailure) else outcome
        if checks["host copies"] != "ok":  # every other check reads its result that way
            break
    return replace(gpu, checks=checks)
