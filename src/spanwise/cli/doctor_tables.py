"""The doctor's report, for a terminal or as Markdown."""

from rich.console import Group
from rich.text import Text

from spanwise.cli.tables import Rows, markdown_findings, markdown_table, terminal_table
from spanwise.diagnostics.doctor.report import GpuReport, Report
from spanwise.hardware.links import Link
from spanwise.utils.units import format_size

_STYLES = {"ok": "green", "corrupt": "bold red", "hang": "bold red", "FAILED": "bold red", "untested": "dim"}
_ALL_WELL = "Nothing is wrong."
_NO_GUARANTEE = " A link that passes can still fail later, under load."


def for_terminal(report: Report) -> Group:
    parts = [each for rows in _tables(report) for each in (terminal_table(rows, _STYLES), Text())]
    return Group(*parts, *([] if report.findings else [Text(_all_well(report))]))


def as_markdown(report: Report) -> str:
    sections = [markdown_table(rows) for rows in _tables(report)]
    sections.append(markdown_findings(report.findings) if report.findings else _all_well(report))
    return "\n\n".join(["### spanwise doctor", *sections])


def _all_well(report: Report) -> str:
    return _ALL_WELL + _NO_GUARANTEE * bool(report.links)


def _tables(report: Report) -> list[Rows]:
    tables = [[["Software", "Version"], *map(list, report.software.items())]]
    labels = [f"GPU {gpu.index}" for gpu in report.gpus]
    if report.gpus:
        columns = [_facts(gpu) for gpu in report.gpus]
        topics = dict.fromkeys(topic for column in columns for topic in column)
        rows = [[topic, *(column.get(topic, "untested") for column in columns)] for topic in topics]
        tables.append([["Simulated GPUs" if report.simulated else "GPUs", *labels], *rows])
    if report.links:
        cells = {(link.source, link.target): _cell(link) for link in report.links}
        indices = [gpu.index for gpu in report.gpus]
        rows = [[f"from GPU {source}", *(cells.get((source, target), "-") for target in indices)] for source in indices]
        tables.append([["Links", *(f"to {label}" for label in labels)], *rows])
    return tables


def _facts(gpu: GpuReport) -> dict[str, str]:
    return {
        "name": gpu.name,
        "memory": format_size(gpu.total),
        "free": format_size(gpu.free),
        "in use": "yes" if gpu.in_use else "no",
        "capability": ".".join(map(str, gpu.capability)),
        "IOMMU": gpu.iommu,
        "ACS": gpu.acs,
        "PyTorch's kernels": "ok" if gpu.has_kernels else "FAILED",
        **{name: "FAILED" if name in gpu.failures else outcome for name, outcome in gpu.checks.items()},
    }


def _cell(link: Link) -> str:
    return link.status + (f", {link.bandwidth / 1e9:.1f} GB/s" if link.bandwidth else "")
