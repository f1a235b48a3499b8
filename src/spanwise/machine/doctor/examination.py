"""The order of the checks."""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import permutations

from spanwise.findings import Finding, by_severity
from spanwise.machine.doctor.examiner import Broke, Examiner
from spanwise.machine.doctor.report import GpuReport, Link, Report
from spanwise.machine.doctor.verdict import gpu_findings, import_finding, link_findings

PACKAGES = ("flash_attn", "xformers", "bitsandbytes")
RISK = "Testing the links between the GPUs. On a bad link this can hang a GPU, at worst until a reboot."


def examine(test_links: bool, announce: Callable[[str], None], only: Container[int] | None = None) -> Report:
    """`announce` is told of the risk before any link is used. `only` leaves the other GPUs alone."""
    with closing(Examiner()) as examiner:
        report = examiner.run("software:survey")
        if isinstance(report, Broke):
            failure = Finding("driver-mismatch", f"PyTorch can't describe the GPUs: {report.reason}", "try nvidia-smi")
            return Report({}, findings=(failure,))
        findings, software, importable = list(report.findings), dict(report.software), []
        for package in PACKAGES:
            version = examiner.run("software:import_package", package)
            software[package] = "fails to import" if isinstance(version, Broke) else version or "not installed"
            if isinstance(version, Broke):
                findings.append(import_finding(package, version.reason))
            elif version:
                importable.append(package)
        gpus = [_check(examiner, gpu, importable) for gpu in report.gpus if only is None or gpu.index in only]

        usable = {gpu.index for gpu in gpus if gpu.checks.get("host copies") == "ok"}
        pairs = list(permutations((gpu.index for gpu in gpus), 2))
        if wanted := [pair for pair in pairs if test_links and usable.issuperset(pair)]:
            announce(RISK)
        tested = {(link.source, link.target): link for link in _probe(examiner, wanted)}
    why_not = "one of the GPUs can't be used" if test_links else "that was skipped"
    links = [tested.get(pair) or Link(*pair, "untested", why_not) for pair in pairs]
    findings += link_findings(links, gpus)
    findings += (finding for gpu in gpus for finding in gpu_findings(gpu, "flash_attn" in importable))
    return Report(software, tuple(gpus), tuple(links), by_severity(findings))


def probe_links(indices: Sequence[int]) -> list[Link]:
    """Every ordered pair of these GPUs."""
    with closing(Examiner()) as examiner:
        return _probe(examiner, permutations(indices, 2))


def _probe(examiner: Examiner, pairs: Iterable[tuple[int, ...]]) -> list[Link]:
    links = []
    for source, target in pairs:
        link = examiner.run("link_check:check_link", source, target)
        if isinstance(link, Broke):
            detail = f"a copy hung ({link.reason})" if link.hung else f"a copy failed ({link.reason})"
            link = Link(source, target, "hang" if link.hung else "corrupt", detail)
        links.append(link)
    return links


def _check(examiner: Examiner, gpu: GpuReport, packages: list[str]) -> GpuReport:
    checks = {}
    for name in examiner.run("gpu_checks:check_names", packages) if gpu.has_kernels else ():
        outcome = examiner.run("gpu_checks:check_gpu", gpu.index, name)
        checks[name] = outcome.reason if isinstance(outcome, Broke) else outcome
        if checks["host copies"] != "ok":  # every other check reads its result that way
            break
    return replace(gpu, checks=checks)
