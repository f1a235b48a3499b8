"""What a client may choose for a launch: every option of `serve`, but with no way to name a path or to run code."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, create_model, model_validator

from spanwise.config import LOAD_OPTIONS, NO_PROJECTOR
from spanwise.engine.config import ENGINE_OPTIONS, EngineConfig
from spanwise.frontend.templates import BUILT_IN, find_template
from spanwise.protocol.fields import field_type
from spanwise.utils.options import Option
from spanwise.utils.placement_text import NAMED_MAP

_CHAT_TEMPLATE = Option(
    "A built-in template.",
    name="chat_template",
    annotation=str | None,
    choices=tuple(BUILT_IN),
    label="Chat template",
    advanced=True,
)
_OPTIONS = [*LOAD_OPTIONS.values(), *ENGINE_OPTIONS.values(), _CHAT_TEMPLATE]
_ON_THE_FORM = [option for option in _OPTIONS if option.label]
_NOT_SCALARS = {
    "gpus": Annotated[list[int], Field(min_length=1, max_length=64, fail_fast=True)] | Literal["all"],
    "max_memory": int | str | dict[int | str, int | str],
    "device_map": Annotated[str, Field(pattern=NAMED_MAP)] | dict[str, int | str],
}
_NAME_FILES = ("adapter", "tokenizer", "speculate")

Locate = Callable[[str, str], str]  # from a setting's name and value to the path or the Hub name that it stands for


def _field(option: Option) -> tuple[Any, Any]:
    kind: Any = _NOT_SCALARS.get(option.name) or field_type(option)
    return kind | None if option.optional else kind, option.default


_FIELDS: dict[str, Any] = {option.name: _field(option) for option in _OPTIONS}
_Fields: Any = create_model("Fields", **_FIELDS)


class Settings(_Fields):
    """A model's options. One that is left out is the operator's."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @property
    def chosen(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, include=set(_FIELDS))

    def applied_to(self, config: EngineConfig, locate: Locate) -> EngineConfig:
        chosen = self.chosen
        for name in _NAME_FILES:
            if chosen.get(name) and chosen[name] not in LOAD_OPTIONS[name].keywords:
                chosen[name] = locate(name, chosen[name])
        changes = {name: chosen.pop(name) for name in ENGINE_OPTIONS if name in chosen}
        if template := chosen.pop(_CHAT_TEMPLATE.name, None):
            changes["template"] = find_template(template)
        return replace(config, options=config.options.updated(**chosen), **changes)


class LaunchSettings(Settings):
    """Those of a request, in which an adapter, a tokenizer or a draft model is one of the server's, by its uid."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_code_and_paths(cls, given: Any) -> Any:
        if isinstance(given, dict) and "trust_remote_code" in given:
            raise ValueError("trust_remote_code can't be set over HTTP; the operator passes --trust-remote-code")
        if isinstance(given, dict) and given.get("mmproj") not in (None, NO_PROJECTOR):
            raise ValueError(f'over HTTP mmproj can only be "{NO_PROJECTOR}"; a --config file can name a file')
        return given


def default_settings(config: EngineConfig) -> dict[str, Any]:
    """What each of the form's settings is if it is left out. None, like "auto", leaves it to the plan."""
    values = {each.name: getattr(config.options, each.attribute) for each in _ON_THE_FORM if each is not _CHAT_TEMPLATE}
    if config.options.draft_model:  # a client isn't told its path
        values["speculate"] = "draft model"
    built_in = [name for name, template in BUILT_IN.items() if template == config.template]
    return values | {_CHAT_TEMPLATE.name: [*built_in, "file"][0] if config.template else None}


def form_fields() -> list[dict[str, Any]]:
    """What the page builds its form from. The GPUs aren't here: it draws those from the machine."""
    return [_form_field(option) for option in _ON_THE_FORM if option.name != "gpus"]


def _form_field(option: Option) -> dict[str, Any]:
    field = {"name": option.name, "label": option.label, "help": option.help, "advanced": option.advanced}
    if option.keywords:  # its "none" is a value like the others, and no null
        return field | {"choices": [*option.keywords]}
    if choices := [False, True] if option.scalar_type is bool else option.choices:
        return field | {"choices": [None] * option.optional + [*choices]}
    low, high = option.http_bounds or option.bounds or (None, None)
    numeric = {"type": "number", "min": low, "max": None if high == math.inf else high}
    return field | {"input": {int: numeric, float: numeric | {"step": "any"}}.get(option.scalar_type, {"type": "text"})}
