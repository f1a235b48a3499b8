"""Runs a benchmark's sides one after the other, so that each has the GPUs to itself. Nothing here imports torch."""

import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from spanwise.diagnostics.bench.isolation import Isolation, Outcome
from spanwise.diagnostics.bench.job import Answer, Job, StockArguments, Workload
from spanwise.diagnostics.bench.report import (
    Comparison,
    Drafts,
    Estimate,
    FastPath,
    Figures,
    MixedFigures,
    Placement,
    Report,
    Side,
)
from spanwise.diagnostics.bench.verdicts import failure_finding, logits_findings
from spanwise.diagnostics.doctor.report import Report as Machine
from spanwise.engine.events import ModelInfo
from spanwise.findings import Finding, SpanwiseError, by_severity
from spanwise.utils.versions import installed

_ENGINE, _STOCK, _PLAIN = "Spanwise", "stock transformers", "the plain path"
_CRASHES = ("fast-path", "device-assert", "worker-died")  # that a fast path may have caused


def benchmark(job: Job, isolation: Isolation, with_stock: bool, before_links: Callable[[], None]) -> Report:
    """`before_links` is called before stock transformers may copy from one GPU to another.

    Raises `SpanwiseError` if the engine can't load the model. Whatever fails after that is in the report.
    """
    with tempfile.TemporaryDirectory(prefix="spanwise-") as folder:
        scratch = Path(folder)
        engine = _run_engine(job, isolation, scratch)
        machine, ready, info = engine.last(Machine), engine.last(Job), engine.last(ModelInfo)
        placement, workload = engine.last(Placement), engine.last(Workload)
        cards = {f"cuda:{gpu.index}": gpu.name for gpu in machine.gpus} if machine else {}

        def reworded(finding: Finding) -> Finding:
            """With the user's name for the model, and for a fast path, the card's name beside its device."""
            message = finding.message.replace(str(scratch / "model"), job.model)
            for device, card in cards.items() if finding.cause == "fast-path" else ():
                message = re.sub(rf"\b{device}\b", f"{device} ({card})", message)
            return replace(finding, message=message)

        if not (machine and ready and info and placement and workload):
            died = engine.failure[0].cause == "worker-died"  # any other refusal speaks for itself
            raise SpanwiseError(*map(reworded, [failure_finding(_ENGINE, engine, "error")] if died else engine.failure))
        ready, answers = replace(ready, workload=workload), engine.every(Answer)
        isolation = replace(isolation, load_limit=isolation.time_limit + 2 * engine.seconds)
        outcomes = {_ENGINE: engine}
        if with_stock and not engine.failure:
            if len(job.options.gpus if isinstance(job.options.gpus, list) else cards) > 1:
                before_links()
            arguments = engine.last(StockArguments)
            outcomes[_STOCK] = isolation.run(
                _STOCK, f"{__package__}.stock_side:run", ready, arguments, placement, answers
            )
        if not engine.failure and not any(each.agree for each in _comparisons(outcomes)):
            outcomes[_PLAIN] = isolation.run(_PLAIN, f"{__package__}.plain_side:run", ready, placement, answers)

    logits, stock = _comparisons(outcomes), _side(outcomes[_STOCK]) if _STOCK in outcomes else None
    return Report(
        model=job.model,
        random_weights=ready.model != job.model,
        software=machine.software
        | {name: str(installed(name) or "not installed") for name in ("triton", "bitsandbytes")},
        cards=cards,
        workload=workload,
        spanwise=_side(engine),
        stock=stock,
        fast_paths=tuple(FastPath(name, device, cards.get(device, "CPU")) for name, device in sorted(info.fast_paths)),
        logits=logits,
        findings=by_severity(map(reworded, [*logits_findings(logits, stock), *_findings(outcomes)])),
        estimates=tuple(engine.every(Estimate)),
        drafts=engine.last(Drafts) or Drafts(),
    )


def _run_engine(job: Job, isolation: Isolation, scratch: Path) -> Outcome:
    """An engine that crashes is measured again without any fast path, which shows whether they are the cause."""
    first = isolation.run(_ENGINE, f"{__package__}.engine_side:run", job, scratch)
    ready, info = first.last(Job), first.last(ModelInfo)
    had_any = info.fast_paths if info else not job.options.enforce_eager  # they are tested while it loads
    if not (ready and had_any and first.failure and first.failure[0].cause in _CRASHES):
        return first
    eager = replace(ready, options=replace(ready.options, enforce_eager=True))
    second = isolation.run(_ENGINE, f"{__package__}.engine_side:run", eager, scratch)
    crash = failure_finding(f"with its fast paths, {_ENGINE}", first, "error")
    crash = replace(crash, cause="fast-path", message=f"{crash.message}\nIt was run again with --enforce-eager.")
    second.messages += [crash, *first.every(Finding)]
    return second


def _comparisons(outcomes: dict[str, Outcome]) -> tuple[Comparison, ...]:
    return tuple(each for outcome in outcomes.values() for each in outcome.every(Comparison))


def _side(outcome: Outcome) -> Side:
    failure = outcome.failure[0].message if outcome.failure else None
    return Side(outcome.last(Placement), tuple(outcome.every(Figures)), failure, outcome.last(MixedFigures))


def _findings(outcomes: dict[str, Outcome]) -> Iterator[Finding]:
    for title, outcome in outcomes.items():
        yield from outcome.every(Finding)
        if outcome.failure:
            yield failure_finding(title, outcome, "error" if title == _ENGINE else "warning")
