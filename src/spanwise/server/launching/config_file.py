"""Reads `serve --config FILE`: models by name, each with its options, aliases and default sampling."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import tomli
import yaml
from huggingface_hub.utils import HFValidationError, validate_repo_id
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, field_validator

from spanwise.checkpoint.gguf.filenames import is_gguf, parse_name
from spanwise.config import SAMPLING_OPTIONS
from spanwise.engine.config import EngineConfig, Template
from spanwise.findings import SpanwiseError, refusal, unknown
from spanwise.frontend.templates import find_template, is_built_in
from spanwise.protocol.fields import describe_problem
from spanwise.protocol.requests import API_DEFAULTS, MaxTokens, SamplingFields
from spanwise.server.launching.catalog import Listing
from spanwise.server.launching.settings import Settings
from spanwise.server.names import uid_of
from spanwise.utils.near_paths import absence_of
from spanwise.utils.placement_text import parse_gpus, parse_limits, read_device_map
from spanwise.utils.textfiles import expanded, read_text

VERSION = 1
_Name = Annotated[str, Field(min_length=1)]
_SAMPLING: dict[str, Any] = {
    name: (field.annotation, None) for name, field in SamplingFields.model_fields.items() if name in SAMPLING_OPTIONS
}
_Sampling = create_model("Sampling", __config__=ConfigDict(extra="forbid"), max_tokens=(MaxTokens, None), **_SAMPLING)


class _Model(Settings):
    model: _Name
    aliases: list[_Name] = Field(default_factory=list)
    sampling: dict[str, Any] = Field(default_factory=dict)
    launch: bool = False
    revision: _Name | None = None
    chat_template: _Name | None = None  # a file will do too

    @field_validator("aliases", mode="before")
    @classmethod
    def _as_several(cls, aliases: Any) -> Any:
        return [aliases] if isinstance(aliases, str) else aliases


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    version: int = VERSION
    models: dict[_Name, Any] = Field(min_length=1)


def read_config(path: Path, defaults: EngineConfig) -> list[Listing]:
    """`defaults` has the operator's flags. A mistake raises, with its key."""
    content = _parse(path)
    if isinstance(content, dict) and isinstance(content.get("version"), int) and content["version"] != VERSION:
        message = f"{path} has format {content['version']!r}, and this Spanwise reads format {VERSION}."
        raise refusal("version-mismatch", message, "upgrade Spanwise")
    with _naming(path):
        models = _validated(_File, content, "").models
        listings = [_listing(name, fields, path.parent, defaults) for name, fields in models.items()]
        owners: dict[str, Listing] = {}
        for listing in listings:
            for name in listing.names:
                if (owner := owners.setdefault(name, listing)) is not listing:
                    raise refusal(
                        "usage", f"models.{listing.names[0]}: models.{owner.names[0]} is called {name!r} too."
                    )
    return listings


def _listing(name: str, fields: Any, folder: Path, defaults: EngineConfig) -> Listing:
    key = f"models.{name}"
    if rest := _rest_of_dotted_name(fields):
        raise refusal(
            "usage", f"{key}.{rest}: in TOML, a name with a dot needs quotes.", f'write [models."{name}.{rest}"]'
        )
    entry = _validated(_Model, _with_flags_read(fields, key, folder), key)
    sampling = _validated(_Sampling, entry.sampling, f"{key}.sampling").model_dump(exclude_none=True)
    with _naming(f"{key}.model"):
        options = replace(defaults.options, tensor_parallel=None)
        config = replace(defaults, model=_locate(folder, entry.model), options=options, stages=1)
    for setting, value in entry.chosen.items():
        with _naming(f"{key}.{setting}"):
            if setting == "chat_template" and value:
                config = replace(config, template=_template(folder, value))
            elif setting == "mmproj" and value and (folder / expanded(value)).is_file():  # or else it is the model's
                path = (folder / expanded(value)).absolute()
                config = replace(config, options=replace(config.options, mmproj=str(path)))
            elif setting not in ("stages", "tensor_parallel"):  # which may clash with another
                config = Settings(**{setting: value}).applied_to(config, lambda _, name: _locate(folder, name))
    with _naming(key):
        options = config.options.updated(**{"revision": entry.revision} if entry.revision else {})
        options = options.updated(tensor_parallel=entry.chosen.get("tensor_parallel", defaults.options.tensor_parallel))
        config = replace(config, options=options, stages=entry.chosen.get("stages", defaults.stages))
    params = API_DEFAULTS.updated(max_new_tokens=sampling.pop("max_tokens", None), **sampling)
    return Listing([*dict.fromkeys([name, uid_of(name), *entry.aliases])], config, params, stays=entry.launch)


def _rest_of_dotted_name(fields: Any) -> str | None:
    """TOML reads `[models.qwen2.5-coder]` as a table `5-coder` in the model `qwen2`."""
    for part, inner in fields.items() if isinstance(fields, dict) else ():
        if isinstance(inner, dict) and part not in _Model.model_fields:
            if "model" in inner:
                return str(part)
            if rest := _rest_of_dotted_name(inner):
                return f"{part}.{rest}"
    return None


def _with_flags_read(fields: Any, key: str, folder: Path) -> Any:
    """A value may be written as on the command line, where that has a syntax of its own."""
    if not isinstance(fields, dict):
        return fields
    readers: dict[str, Callable[[str], Any]] = {
        "gpus": parse_gpus,
        "max_memory": parse_limits,
        "device_map": partial(read_device_map, folder=folder),
    }
    read = dict(fields)
    for written, value in fields.items():
        name = str(written).replace("-", "_")
        if name in readers and (isinstance(value, str) or (name == "gpus" and isinstance(value, int))):
            with _naming(f"{key}.{written}"):
                read[written] = readers[name](str(value))
    return read


def _template(folder: Path, value: str) -> Template:
    path = folder / expanded(value)
    return find_template(str(path) if path.suffix and not is_built_in(value) else value)


def _locate(folder: Path, value: str) -> str:
    """A path is relative to the config file. Anything else must have the form of a name on the Hub."""
    path, name = expanded(value), parse_name(value)
    if (folder / path).exists() or (not name.file and (folder / expanded(name.place)).is_dir()):
        return str((folder / path).absolute())
    with suppress(HFValidationError):
        validate_repo_id(name.place)
        if not (folder / path.parts[0]).is_dir() and ("/" in value or not is_gguf(value)):
            return value
    raise refusal("usage", absence_of(folder / path), "give a folder, a GGUF file, or a name on the Hub")


def _validated(schema: type[BaseModel], fields: Any, key: str) -> Any:
    """Keys may be spelled as their flags are, with dashes."""
    if not isinstance(fields, dict):
        raise refusal("usage", f"{key or 'it'} must be a table of keys and values.")
    spelled: dict[str, Any] = {}
    for written, value in fields.items():
        with _naming(f"{key}.{written}".lstrip(".")):
            if (name := str(written).replace("-", "_")) not in schema.model_fields:
                if schema is _Model and name in _Sampling.model_fields:
                    raise refusal("usage", "this key goes under sampling.")
                raise unknown("key", written, schema.model_fields)
            if name in spelled:
                raise refusal("usage", "this key is given twice.")
        if value is not None or name not in ("aliases", "sampling"):  # in YAML, all their lines may be commented out
            spelled[name] = value
    try:
        return schema.model_validate(spelled)
    except ValidationError as error:
        finding, _ = describe_problem(error.errors(), "", "")
        raise SpanwiseError(replace(finding, message=f"{key}.{finding.message}".lstrip("."))) from None


@contextmanager
def _naming(place: object) -> Iterator[None]:
    try:
        yield
    except SpanwiseError as error:
        raise SpanwiseError(*(replace(each, message=f"{place}: {each.message}") for each in error.findings)) from None


def _parse(path: Path) -> Any:
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise refusal("usage", f"{path} must be TOML or YAML.", "end its name with .toml or .yaml")
    text = read_text(path, "config file")
    try:
        return tomli.loads(text) if path.suffix.lower() == ".toml" else yaml.load(text, _YamlLoader)
    except (tomli.TOMLDecodeError, yaml.YAMLError) as error:
        why = re.sub(r'\s+in "<unicode string>"(, line \d+).*\n.*\n\s*\^', r"\1", str(error)).replace("\n", ": ")
        raise refusal("usage", f"{path} can't be read: {why}.") from error


class _YamlLoader(yaml.SafeLoader):
    """PyYAML would let the last of two equal keys win, and would read a revision such as 2025-01-09 as a date."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for at, (key, _) in enumerate(node.value):
            if key.value in keys[:at]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_YamlLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
