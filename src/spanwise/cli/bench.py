"""`spanwise bench`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

from spanwise.cli.bench_tables import as_markdown, for_terminal
from spanwise.cli.command import Debug, Json, Markdown, finish, finish_with_tables, flag
from spanwise.cli.flags import Model, Simulation, simulated_in_children
from spanwise.cli.option_flags import LoadFlags
from spanwise.diagnostics.bench.benchmark import benchmark
from spanwise.diagnostics.bench.isolation import Isolation
from spanwise.diagnostics.bench.job import MIN_TOKENS, Job, Workload
from spanwise.findings import refusal
from spanwise.simulator.config import SimulatorConfig
from spanwise.utils.terminal import tell, warn_and_pause

_TIMED, _COUNTED = Workload(128, 128, timed=True), Workload(8, 6, timed=False)
_PANEL = "Benchmark"
_DAY = 86_400  # seconds

PromptTokens = Annotated[int | None, flag(_PANEL, "Of each request. Default: 128.", metavar="N")]
NewTokens = Annotated[int | None, flag(_PANEL, "Of each answer. Default: 128.", metavar="N")]


def bench(
    *,
    model: Model,
    prompt_tokens: PromptTokens = None,
    new_tokens: NewTokens = None,
    skip_stock: Annotated[bool, flag(_PANEL, "Don't run stock transformers.", "--skip-stock")] = False,
    time_limit: Annotated[
        float, flag(_PANEL, "Give up on a side whose measurement takes longer. Default: 300.", metavar="SECONDS")
    ] = 300,
    markdown: Markdown = False,
    json: Json = False,
    options: LoadFlags,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Measure a model beside stock transformers, and compare their logits. A config alone gets random weights."""
    if json and markdown:
        raise refusal("usage", "choose --json or --markdown, not both.")
    check_time_limit(time_limit)
    if options.shard_count > 1 or options.replica_count > 1:
        raise refusal("usage", "spanwise bench measures one process.", "spanwise tune times ranks and replicas")
    with simulated_in_children(simulation), unwinding_on_sigterm():
        simulated = SimulatorConfig.inherited() is not None
        workload = chosen_workload(prompt_tokens, new_tokens, simulated)
        isolation = Isolation(tell, time_limit, debug=debug)
        report = benchmark(Job(model, options, workload, debug), isolation, not skip_stock, _warn_of_links)
    report = replace(report, simulated=simulated)
    if json:
        finish(report.findings, report.as_dict())
    finish_with_tables(report.findings, for_terminal(report), as_markdown(report) if markdown else None)


def check_time_limit(time_limit: float) -> None:
    if not 1 <= time_limit <= _DAY:
        raise refusal("usage", f"--time-limit must be from 1 to {_DAY:,} seconds, not {time_limit:g}.")


def chosen_workload(prompt_tokens: int | None, new_tokens: int | None, simulated: bool) -> Workload:
    """The simulator's time says nothing about a GPU's."""
    for name, tokens in {"--prompt-tokens": prompt_tokens, "--new-tokens": new_tokens}.items():
        if tokens is not None and tokens < MIN_TOKENS:
            raise refusal("usage", f"{name} must be at least {MIN_TOKENS}, not {tokens}.")
    usual = _COUNTED if simulated else _TIMED
    return Workload(prompt_tokens or usual.prompt_tokens, new_tokens or usual.new_tokens, usual.timed)


def _warn_of_links() -> None:
    risk = "Stock transformers copies straight between GPUs. On a bad link that can hang one, at worst until a reboot."
    warn_and_pause(f"{risk} --skip-stock leaves it out.")


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Treat it like Ctrl-C, so that temporary files, such as gigabytes of random weights, aren't left behind."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
