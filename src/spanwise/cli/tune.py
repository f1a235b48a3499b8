"""`spanwise tune`."""

from dataclasses import replace
from typing import Annotated

from rich.console import Group
from rich.text import Text

from spanwise.cli.bench import NewTokens, PromptTokens, check_time_limit, chosen_workload, unwinding_on_sigterm
from spanwise.cli.command import Debug, Json, finish, finish_with_tables, flag
from spanwise.cli.engine_flags import HangTimeout, ServingFlags, batching_config
from spanwise.cli.flags import Model, Simulation, simulated_in_children
from spanwise.cli.tables import terminal_table
from spanwise.findings import refusal
from spanwise.simulator.config import SimulatorConfig
from spanwise.tuning import choices
from spanwise.tuning.report import Report, Result
from spanwise.tuning.tuner import Tuner
from spanwise.utils.terminal import printable, tell
from spanwise.utils.units import counted

_PANEL = "Benchmark"
_MOST_USERS = 1024
_STYLES = {"chosen": "bold green", "FAILED": "bold red", "WRONG LOGITS": "bold red", "skipped": "dim"}


def tune(
    *,
    model: Model,
    users: Annotated[int, flag(_PANEL, "Requests at once to tune for. Default: 1.", metavar="N")] = 1,
    prompt_tokens: PromptTokens = None,
    new_tokens: NewTokens = None,
    time_limit: Annotated[
        float, flag(_PANEL, "For all the layouts together. Default: 1800.", metavar="SECONDS")
    ] = 1800,
    forget: Annotated[
        bool, flag(_PANEL, "Forget what was chosen for this model, and measure nothing.", "--forget")
    ] = False,
    hang_timeout: HangTimeout = 300,
    json: Json = False,
    options: ServingFlags,
    simulation: Simulation,
    debug: Debug = False,
) -> None:
    """Time the ways to run a model on this machine, and remember the fastest. spanwise serve then uses it."""
    if forget:
        count = choices.forget(model)
        tell(f"Forgot {counted(count, 'choice')} for {model}." if count else f"Nothing was remembered for {model}.")
        finish([], {"version": 1, "model": model, "forgotten": count} if json else None)
    if not 1 <= users <= _MOST_USERS:
        raise refusal("usage", f"--users must be from 1 to {_MOST_USERS:,}, not {users}.")
    check_time_limit(time_limit)
    if options.tensor_parallel or options.replicas:
        message = "spanwise tune chooses --tensor-parallel and --replicas itself."
        raise refusal("usage", message, "leave them out; --gpus says which GPUs it may use")
    config = batching_config(model, options, None, hang_timeout, None, debug)
    with simulated_in_children(simulation), unwinding_on_sigterm():
        simulated = SimulatorConfig.inherited() is not None
        workload = chosen_workload(prompt_tokens, new_tokens, simulated)
        report = replace(Tuner(config, workload, users, time_limit, tell).tune(), simulated=simulated)
    if json:
        finish(report.findings, report.as_dict())
    finish_with_tables(report.findings, _for_terminal(report), None)


def _for_terminal(report: Report) -> Group:
    workload, who = report.workload, f"{report.users} users at once" if report.users > 1 else "one user"
    sizes = f"{workload.prompt_tokens:,} tokens of prompt and {workload.new_tokens:,} of answer"
    lines = [f"{report.model}, for {who}, with {sizes}."]
    if report.simulated:
        lines.append("The GPUs are simulated, so each layout is run and checked, but ranked by its estimate.")
    if any(each.drafted for each in report.results):
        lines.append("A speed with * is with speculation, which the estimates leave out.")
    heading = ["Layout", "Tokens/s", "Estimated", "First token", "Logits' error", "Result"]
    rows = [_row(each, report) for each in report.results]
    table = terminal_table([heading, *rows], _STYLES)
    return Group(Text(printable(" ".join(lines))), Text(), table, Text(), *map(Text, _conclusion(report)))


def _row(result: Result, report: Report) -> list[str]:
    speed, estimate = result.tokens_per_second, result.layout.estimate
    first, logits = result.first_token_seconds, result.logits
    return [
        result.layout.name + " (default)" * (result is report.results[0]),
        f"{speed:,.1f}{'*' * result.drafted}" if speed else "simulated" if result.answers else "-",
        f"{estimate:,.1f}" if estimate else "-",
        f"{1000 * first:,.0f} ms" if first else "-",
        "-" if logits is None else "not finite" if logits.error is None else f"{logits.error:.2g}",
        "chosen" if result is report.chosen else _verdict(result),
    ]


def _verdict(result: Result) -> str:
    if result.skipped:
        return f"skipped, {result.skipped}"
    if result.failure:
        return "FAILED"
    return "not checked" if result.logits is None else "sound" if result.logits.agree else "WRONG LOGITS"


def _conclusion(report: Report) -> list[str]:
    chosen, default = report.chosen, report.results[0]
    if chosen is None:
        return []
    if chosen is default:
        return ["The default stays."]
    gain = f", {chosen.speed / default.speed:.2f} times as fast as the default" if default.speed else ""
    return [f"Chosen: {chosen.layout.flags}{gain}{' by the estimates' * bool(gain and report.simulated)}."]
