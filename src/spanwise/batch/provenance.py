"""Records which model and settings gave each answer, so that one file doesn't mix two by accident."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from spanwise.config import LOAD_OPTIONS, SAMPLING_OPTIONS, SamplingParams
from spanwise.engine.config import EngineConfig
from spanwise.findings import SpanwiseError, refusal

Record = dict[str, Any]


def provenance_of(config: EngineConfig, fingerprint: str, settings: dict[str, Any]) -> Record:
    return {"model": config.model, "fingerprint": fingerprint, "settings": settings}


def settings_of(config: EngineConfig, sampling: SamplingParams) -> dict[str, Any]:
    """The flags that change answers and aren't at their defaults, as JSON has them."""
    values = [
        (option, getattr(config.options, option.attribute))
        for option in LOAD_OPTIONS.values()
        if option.changes_answers
    ]
    values += [(option, getattr(sampling, option.attribute)) for option in SAMPLING_OPTIONS.values()]
    settings = {option.name: value for option, value in values if value != option.default}
    if config.template:
        settings["chat_template"] = hashlib.sha256(config.template.jinja.encode()).hexdigest()[:12]
    return json.loads(json.dumps(settings))


def check_settings(records: Iterable[Record], settings: dict[str, Any], output: str) -> None:
    for record in records:
        earlier = record.get("settings", settings)
        if changed := [name for name in earlier | settings if earlier.get(name) != settings.get(name)]:
            name = changed[0]
            before, now = (json.dumps(each[name]) if name in each else "not given" for each in (earlier, settings))
            raise _mixed(
                f"{output} has answers for which --{name.replace('_', '-')} was {before}, and now it is {now}."
            )


def check_model(records: Iterable[Record], model: str, fingerprint: str, output: str) -> None:
    """Models are compared by their files, so one that has only been moved or renamed is the same."""
    for record in records:
        if record.get("fingerprint", fingerprint) != fingerprint:
            now = (
                "which has changed since, or has another adapter" if record.get("model") == model else f"not of {model}"
            )
            raise _mixed(f"{output} has answers of the model {record.get('model')}, {now}.")


def _mixed(message: str) -> SpanwiseError:
    return refusal("usage", message, "write to another file, or add --allow-mixed to go on in this one")
