"""A pytest plugin that writes down what a process does as it goes, so that a crash loses nothing."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

VARIABLE = "GPU_CHECK_JOURNAL"
_LAST_LINES = 40


@dataclass(frozen=True)
class Check:
    id: str
    outcome: str = "not run"  # then "running", and "passed", "skipped" or "failed"
    seconds: float = 0
    remarks: list[str] = field(default_factory=list)
    details: str = ""  # of a failure
    section: str = ""  # Markdown for the report
    timings: list[list] = field(default_factory=list)  # each a title, its roofline's seconds and the measured ones


def read(path):
    """The latest about each check, by its id."""
    lines = path.read_text().split("\n")[:-1]  # the last may be half written
    return {check.id: check for check in (Check(**json.loads(line)) for line in lines)}


def last_lines(text):
    return "\n".join(text.splitlines()[-_LAST_LINES:])


def pytest_collection_finish(session):
    for item in session.items:
        _write(Check(item.nodeid))


def pytest_runtest_logstart(nodeid):
    _write(Check(nodeid, "running"))


def pytest_runtest_logreport(report):
    if report.passed and report.when != "call":
        return
    remarks = [text for kind, text in report.user_properties if kind == "remark"]
    timings = [timing for kind, timing in report.user_properties if kind == "timing"]
    check = Check(report.nodeid, report.outcome, report.duration, remarks, timings=timings)
    if report.skipped:
        remarks.append(report.longrepr[2].removeprefix("Skipped: "))
    if report.failed:
        check = replace(check, details=last_lines(report.longreprtext))
    if report.when != "teardown" or read(Path(os.environ[VARIABLE]))[check.id].outcome != "failed":
        _write(replace(check, section=dict(report.user_properties).get("section", "")))


def _write(check):
    with Path(os.environ[VARIABLE]).open("a") as journal:
        print(json.dumps(asdict(check)), file=journal)
