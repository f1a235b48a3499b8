"""Records which model and settings gave each answer, so that one file doesn't mix two by accident."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from spanwise.config import LOAD_OPTIONS, SAMPLING_OPTIONS, SamplingParams
from spanwise.engine.config import EngineConfig
from spanwise.engine.events import Fingerprint
from spanwise.findings import Finding, SpanwiseError, refusal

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
    private = {*config.options.hub, "use_auth_token"}
    settings |= {name: value for name, value in config.options.from_pretrained.items() if name not in private}
    if config.template:
        settings["chat_template"] = hashlib.sha256(config.template.jinja.encode()).hexdigest()[:12]
    return json.loads(json.dumps(settings, default=str, skipkeys=True))


def check_settings(records: Iterable[Record], settings: dict[str, Any], output: str) -> None:
    for record in records:
        earlier = record.get("settings", settings)
        if changed := [name for name in earlier | settings if earlier.get(name) != settings.get(name)]:
            name = changed[0]
            before, now = (json.dumps(each[name]) if name in each else "not given" for each in (earlier, settings))
            raise _mixed(
                f"{output} has answers for which --{name.replace('_', '-')} was {before}, and now it is {now}."
            )


def check_model(records: Iterable[Record], model: str, fingerprint: Fingerprint, output: str) -> Finding | None:
    """Models are compared by their files, so one that has only been moved or renamed is the same.

    Returns a note if some answers can be checked only in part.
    """
    note = None
    for record in records:
        recorded = record.get("fingerprint", fingerprint.digest)
        if recorded == fingerprint.digest:
            continue
        if recorded == fingerprint.sampled:
            message = f"{output} has answers of an earlier release, which recorded only samples of the model's files."
            note = Finding("usage", f"{message} Those are unchanged.", severity="note")
        else:
            now = (
                "which has changed since, or has another adapter" if record.get("model") == model else f"not of {model}"
            )
            raise _mixed(f"{output} has answers of the model {record.get('model')}, {now}.")
    return note


def _mixed(message: str) -> SpanwiseError:
    return refusal("usage", message, "write to another file, or add --allow-mixed to go on in this one")
