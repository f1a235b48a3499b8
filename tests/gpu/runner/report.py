"""The report, as Markdown that can be pasted in public."""

import re
from collections import Counter
from pathlib import Path

from gpu.runner.isolation import ROOT
from spanwise.cli.tables import markdown_table
from spanwise.utils.units import format_size

_GOOD = ("passed", "skipped")


def has_passed(checks):
    return all(check.outcome in _GOOD for check in checks) and any(check.outcome == "passed" for check in checks)


def title_of(check):
    """Such as "engine: graphs[bfloat16-dense]"."""
    return Path(check.id).name.removeprefix("test_").replace(".py", "").replace("::test_", ": ").replace("_", " ")


def summary_of(checks):
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(check.outcome for check in checks).items())
    return f"{'Passed' if has_passed(checks) else 'FAILED'}: {counts}."


def as_markdown(machine, checks, seconds, simulation):
    """`machine` is the doctor's survey. With a `simulation`, there are no times."""
    label = f"**Simulated: {simulation}.** No real GPU was used, so this says nothing about one, and has no speeds."
    cards = [
        [f"cuda:{gpu.index}", gpu.name, ".".join(map(str, gpu.capability)), *map(format_size, (gpu.total, gpu.free))]
        for gpu in machine.gpus
    ]
    results = [
        [
            title_of(check),
            check.outcome if check.outcome in _GOOD else f"**{check.outcome.upper()}**",
            "-" if simulation else f"{check.seconds:.1f}",
            "; ".join(check.remarks),
        ]
        for check in checks
    ]
    sections = [
        "## make gpu-check",
        f"{summary_of(checks)} {label if simulation else f'It took {seconds:.0f} seconds.'}",
        markdown_table(
            [["Device", "Simulated card" if simulation else "Card", "Capability", "Memory", "Free"], *cards]
        ),
        markdown_table([["Software", "Version"], *map(list, machine.software.items())]),
        markdown_table([["Check", "Result", "Seconds", "Remarks"], *results]),
        *_timings(checks),
        *(check.section.strip() for check in checks if check.section),
        *(_failure(check) for check in checks if check.details),
    ]
    return _without_folders("\n\n".join(sections)) + "\n"


def _timings(checks):
    rows = [
        [title_of(check), title, f"{1e6 * roofline:,.1f}"]
        + (["not timed", "-"] if seconds is None else [f"{1e6 * seconds:,.1f}", f"{seconds / roofline:.2f}"])
        for check in checks
        for title, roofline, seconds in check.timings
    ]
    if rows:
        yield "### Kernels against the roofline"
        yield markdown_table([["Check", "Work", "Roofline, µs", "Measured, µs", "Ratio"], *rows])


def _failure(check):
    details = check.details.replace("```", "'''")
    return f"### Failed: {title_of(check)}\n\n```text\n{details}\n```"


def _without_folders(text):
    """A traceback's paths may hold a user's name."""
    text = re.sub(r"[^\s'\"(]*/(site-packages|pytest-of-[^/\s]+)/", "", text.replace(f"{ROOT}/", ""))
    return text.replace(f"{Path.home()}/", "~/")
