"""How a setting is declared, so that its checks, its flag and its field in a request all come from one place."""

import math
from dataclasses import dataclass, fields, replace
from types import NoneType
from typing import Any, get_args, get_type_hints

from spanwise.findings import refusal, unknown

Bounds = tuple[float, float]  # the lowest and the highest value allowed


@dataclass(frozen=True)
class Option:
    """Declares a field of a dataclass as a setting: `batch: Annotated[int, Option(...)] = 1`."""

    help: str
    group: str | None = None  # its heading in --help. Without one it has no flag
    metavar: str | None = None
    name: str = ""  # of a load option's keyword, flag and JSON field, if that isn't the attribute's name
    when_unset: str = ""  # what the default of None means, for --help
    choices: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()  # of an option that also takes a model's name: the values that aren't one
    bounds: Bounds | None = None
    http_bounds: Bounds | None = None  # where a request's limits differ from `bounds`
    label: str = ""  # on the page's form, which has only the load options that have one
    advanced: bool = False  # the form has it under "More settings"
    one_model: bool = False  # it belongs to one particular model, so `--models-dir` refuses it
    changes_answers: bool = False  # `spanwise batch` records it, and refuses to go on with another value
    all_ranks: bool = False  # every rank of a pipeline must be given the same value

    # `options_of` fills these in from the field.
    attribute: str = ""
    annotation: Any = None
    default: Any = None

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def optional(self) -> bool:
        return NoneType in get_args(self.annotation)

    @property
    def scalar_type(self) -> type:
        """int, float or bool if its values are that, and otherwise str."""
        return next((kind for kind in (bool, int, float) if self.annotation in (kind, kind | None)), str)

    def check(self, value: Any) -> None:
        if value is None and self.optional:
            return
        if self.choices and value not in self.choices:
            raise unknown(f"{self.name} value", value, self.choices)
        if self.bounds:
            (low, high), whole = self.bounds, self.scalar_type is int
            if not (isinstance(value, int if whole else int | float) and low <= value <= high):
                allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
                raise refusal("usage", f"{self.name} must be a {'whole ' * whole}number {allowed}, not {value!r}.")


def options_of(cls: type) -> dict[str, Option]:
    """The settings that a dataclass declares, by name, in order."""
    hints, options = get_type_hints(cls, include_extras=True), []
    for field in fields(cls):
        match get_args(hints[field.name]):
            case annotation, Option() as option:
                default = field.default_factory() if callable(field.default_factory) else field.default
                name = option.name or field.name
                options.append(replace(option, name=name, attribute=field.name, annotation=annotation, default=default))
    return {option.name: option for option in options}


def check_options(settings: Any, options: dict[str, Option]) -> None:
    for option in options.values():
        option.check(getattr(settings, option.attribute))
