"""A benchmark's report, for a terminal or as Markdown."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rich.console import Group
from rich.text import Text

from spanwise.cli.tables import Rows, markdown_findings, markdown_table, terminal_table
from spanwise.diagnostics.bench.job import CONCURRENCIES, MIXED_REQUESTS
from spanwise.diagnostics.bench.report import Comparison, Report, Side
from spanwise.utils.terminal import printable
from spanwise.utils.units import counted

_STYLES = {"agree": "green", "DISAGREE": "bold red", "FAILED": "bold red"}
_REFERENCES = {"stock": "stock transformers", "plain": "Spanwise's plain path"}
# By a figure's name: its label, and what it is multiplied by.
_SPEEDS = {"tokens_per_second": ("tokens a second", 1), "first_token_seconds": ("ms to first token", 1000)}
_COUNTS = {"launches": ("launches a step", 1), "syncs": ("syncs a step", 1)}


def for_terminal(report: Report) -> Group:
    parts = (
        Text(printable(section)) if isinstance(section, str) else terminal_table(section, _STYLES)
        for section in _sections(report)
    )
    return Group(*(each for part in parts for each in (part, Text())))


def as_markdown(report: Report) -> str:
    """A model's folder or file is named without the folders above it, since reports get pasted in public."""
    path = Path(report.model).expanduser()
    is_local = path.is_absolute() or path.exists()  # a folder may have a tag after it
    name = path.resolve().name if path.is_dir() else path.name if is_local else report.model
    sections = [
        section if isinstance(section, str) else markdown_table(section)
        for section in _sections(replace(report, model=name))
    ]
    if findings := report.findings:
        text = markdown_findings(findings)
        sections.append(text.replace(report.model, name) if len(path.parts) > 1 else text)
    return "\n\n".join(["### spanwise bench", *sections])


def _sections(report: Report) -> Iterator[Rows | str]:
    yield _introduction(report)
    yield [["Software", "Version"], *map(list, report.software.items())]
    yield _figures(report)
    if report.drafts.tokens:
        yield _on_drafts(report)
    if report.estimates:
        yield _estimates(report)
    yield _devices(report)
    if report.logits:
        yield [["Logits beside", "Result", "Error", "Tolerance"], *map(_comparison, report.logits)]
    if report.stock and report.spanwise.placement and report.spanwise.placement.quantization:
        yield "Stock's logits aren't comparable, since it doesn't compute with the same quantized weights."


def _introduction(report: Report) -> str:
    workload = report.workload
    weights = ", with random weights, the same for both sides" * report.random_weights
    sizes = f"Each request has {workload.prompt_tokens:,} tokens of prompt and {workload.new_tokens:,} of answer"
    sizes += ", or at most that many where lengths are mixed."
    simulated = " The GPUs are simulated, so these are counts for one decode step, and no speed is measured."
    return f"{report.model}{weights}. {sizes}{simulated * report.simulated}"


def _on_drafts(report: Report) -> str:
    drafts, counts = report.drafts, " Its counts are for each token, since a step may give several." * report.simulated
    return (
        f"Spanwise speculated: {drafts.accepted:,} of {counted(drafts.tokens, 'draft token')} were accepted, on prompts"
        f" of random words.{counts} Stock and the roofline don't speculate, nor does --speculate none."
    )


def _figures(report: Report) -> Rows:
    sides = report.spanwise, report.stock
    rows = [["", "Spanwise", "Stock", "Ratio"], ["weights", *map(_weights, sides), ""]]
    rows.append(
        ["devices", *(", ".join(side.placement.devices) if side and side.placement else "-" for side in sides), ""]
    )
    for requests in CONCURRENCIES:
        for name, (label, scale) in (_SPEEDS if report.workload.timed else _COUNTS).items():
            cells = (_cell(side, side.figure(requests, name) if side else None, scale) for side in sides)
            rows.append([f"{counted(requests, 'request')}: {label}", *cells, _ratio(report.ratio(requests, name))])
    title, ours = f"{MIXED_REQUESTS} mixed lengths", report.spanwise
    if report.workload.timed:
        cells = (_cell(side, side.mixed.tokens_per_second if side and side.mixed else None) for side in sides)
        rows.append([f"{title}: tokens a second", *cells, _ratio(report.mixed_ratio)])
    share = _cell(ours, ours.mixed.share_in_step if ours.mixed else None, 100)
    return [*rows, [f"{title}: % of running in a step", share, "-", "-"]]


def _estimates(report: Report) -> Rows:
    rows = [["Spanwise beside its roofline", "Measured", "Estimated", "Ratio"]]
    for estimate in report.estimates:
        for name, (label, scale) in _SPEEDS.items():
            measured, estimated = report.spanwise.figure(estimate.requests, name), getattr(estimate, name)
            cells = (_cell(report.spanwise, value, scale) for value in (measured, estimated))
            title = f"{counted(estimate.requests, 'request')}: {label}"
            rows.append([title, *cells, _ratio(measured and measured / estimated)])
    return rows


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def _weights(side: Side | None) -> str:
    if side is None:
        return "not run"
    return ", ".join(filter(None, (side.placement.quantization, side.placement.dtype))) if side.placement else "-"


def _cell(side: Side | None, value: float | None, scale: int = 1) -> str:
    if value is not None:
        return f"{value * scale:,.1f}".removesuffix(".0")
    return "FAILED" if side and side.failure else "-"


def _devices(report: Report) -> Rows:
    """Every GPU, and the CPU if the engine uses it. The fast paths that failed are among the findings."""
    used = report.spanwise.placement.devices if report.spanwise.placement else ()
    rows = [["Device", "Simulated card" if report.simulated else "Card", "Fast paths that passed"]]
    for device, card in (report.cards | ({"cpu": "CPU"} if "cpu" in used else {})).items():
        passed = ", ".join(path.name for path in report.fast_paths if path.device == device)
        rows.append([device, card, passed or ("none" if device in used else "(not used by Spanwise)")])
    return rows


def _comparison(comparison: Comparison) -> list[str]:
    error = "flat or not finite" if comparison.error is None else f"{comparison.error:.2g}"
    result = "agree" if comparison.agree else "DISAGREE"
    return [_REFERENCES[comparison.reference], result, error, f"{comparison.tolerance:g}"]
