"""What a client may choose for a launch. Nothing here names a file or runs code: that is for the operator's flags."""

import math
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, create_model, model_validator

from spanwise.config import LOAD_OPTIONS, LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.engine.templates import BUILT_IN
from spanwise.protocol.fields import field_type
from spanwise.utils.options import Option

_CHAT_TEMPLATE = Option(
    "A built-in template.",
    name="chat_template",
    annotation=str | None,
    choices=tuple(BUILT_IN),
    label="Chat template",
    advanced=True,
)
_OPTIONS = [*(option for option in LOAD_OPTIONS.values() if option.label), _CHAT_TEMPLATE]
_GPUS = Annotated[list[int], Field(min_length=1, max_length=64, fail_fast=True)] | Literal["all"]


def _field(option: Option) -> tuple[Any, Any]:
    kind: Any = _GPUS if option.name == "gpus" else field_type(option)
    return kind | None if option.optional else kind, option.default


_FIELDS: dict[str, Any] = {option.name: _field(option) for option in _OPTIONS}
_Fields: Any = create_model("Fields", **_FIELDS)


class LaunchSettings(_Fields):
    """The load options that have a label, and a chat template. A setting that is left out is the operator's."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_remote_code(cls, given: Any) -> Any:
        if isinstance(given, dict) and "trust_remote_code" in given:
            raise ValueError("trust_remote_code can't be set over HTTP; the operator passes --trust-remote-code")
        return given

    @property
    def chosen(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def applied_to(self, options: LoadOptions) -> LoadOptions:
        return options.updated(**self.model_dump(exclude_unset=True, exclude={_CHAT_TEMPLATE.name}))


def default_settings(operator: EngineConfig) -> dict[str, Any]:
    """What the operator's flags make of each setting that is left out. None, like "auto", leaves it to the plan."""
    values = {each.name: getattr(operator.options, each.attribute) for each in _OPTIONS if each is not _CHAT_TEMPLATE}
    built_in = (name for name, template in BUILT_IN.items() if template == operator.template)
    return values | {
        "gpus": "all" if operator.options.gpus == "all" else None,  # a list only limits the choice
        _CHAT_TEMPLATE.name: next(built_in, "file") if operator.template else None,
    }


def form_fields() -> list[dict[str, Any]]:
    """What the page builds its form from. The GPUs aren't here: it draws those from the machine."""
    return [_form_field(option) for option in _OPTIONS if option.name != "gpus"]


def _form_field(option: Option) -> dict[str, Any]:
    field = {"name": option.name, "label": option.label, "help": option.help, "advanced": option.advanced}
    if choices := [False, True] if option.scalar_type is bool else option.choices:
        return field | {"choices": [None] * option.optional + [*choices]}
    low, high = option.http_bounds or option.bounds or (None, None)
    numeric = {"type": "number", "min": low, "max": None if high == math.inf else high}
    return field | {"input": {int: numeric, float: numeric | {"step": "any"}}.get(option.scalar_type, {"type": "text"})}
