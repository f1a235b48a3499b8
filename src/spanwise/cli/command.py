"""What all commands share: groups of flags, and errors as findings with the right exit status."""

import functools
import inspect
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any, NoReturn, get_args

import typer
from rich.console import Console, RenderableType

from spanwise.cli.help import GroupedHelp
from spanwise.findings import Finding, findings_of
from spanwise.utils.terminal import show, styled

# The values that name a file, a model or a text. Of a repeated number or choice the last counts, as an override.
_GIVEN_ONCE = ("DIR", "FILE", "KEY", "MODEL", "NAME", "OUT.jsonl", "PATH", "TEXT")


class Command(GroupedHelp):
    """Refuses a repeated flag whose earlier values would be dropped."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, _, order = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(order).items():
            if count > 1 and not option.multiple and str(option.metavar).endswith(_GIVEN_ONCE):
                message = f"{option.opts[0]} is given {count} times, but only one can be used."
                finish([Finding("usage", message, "give it once")], {} if given.get("json") else None)
        return super().parse_args(ctx, args)


@dataclass(frozen=True)
class Flags:
    """`Annotated[T, Flags(build)]` gives a command the parameters of `build` as flags, and passes it the result."""

    build: Callable[..., Any]


def flag(panel: str, text: str, *names: str, metavar: str | None = None, envvar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, envvar=envvar, rich_help_panel=panel, show_default=False)


Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks and the libraries' warnings.")]
Encoding = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="Of the input, if it is not UTF-8, such as gbk.")
]
Markdown = Annotated[bool, typer.Option("--markdown", help="For a bug report: no user or host names.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def command(function: Callable[..., None]) -> Callable[..., None]:
    own = inspect.signature(function).parameters
    groups = {
        name: marker.build
        for name, parameter in own.items()
        for marker in get_args(parameter.annotation)
        if isinstance(marker, Flags)
    }
    members = {name: inspect.signature(build).parameters for name, build in groups.items()}

    @functools.wraps(function)
    def run(**values: Any) -> None:
        try:
            built = {name: groups[name](**{flag: values[flag] for flag in members[name]}) for name in groups}
            function(**{name: built[name] if name in built else values[name] for name in own})
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            raise typer.Exit(130) from None
        except Exception as error:
            if values["debug"]:
                raise
            finish(findings_of(error), {} if values.get("json") else None)

    flags = {flag.name: flag for name in own for flag in (members[name].values() if name in groups else [own[name]])}
    flags["debug"] = inspect.Parameter("debug", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Debug)
    parameters = [flag.replace(kind=inspect.Parameter.KEYWORD_ONLY) for flag in flags.values()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {flag.name: flag.annotation for flag in parameters}
    return run


def finish(findings: Sequence[Finding], report: dict[str, Any] | None = None) -> NoReturn:
    """End a command: print the findings, in the JSON `report` if there is one, and exit with their status."""
    if report is None:
        show(*findings)
    else:
        print(json.dumps(report | {"findings": [asdict(finding) for finding in findings]}, indent=2))
    raise typer.Exit(exit_status(findings))


def exit_status(findings: Sequence[Finding]) -> int:
    errors = {finding.cause for finding in findings if finding.severity == "error"}
    return 2 if "usage" in errors else 1 if errors else 0


def finish_with_tables(findings: Sequence[Finding], tables: RenderableType, markdown: str | None) -> NoReturn:
    """End a command that prints a report. `markdown`, if given, has the findings in it and replaces the tables."""
    if markdown is not None:
        print(markdown)
    else:
        console = Console()
        console.print(tables)
        for finding in findings:
            console.print(styled(finding), soft_wrap=True)
    raise typer.Exit(exit_status(findings))
