"""Turns a script's rows and settings into the JSON that a file would have."""

import base64
import io
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from PIL import Image
from pydantic import BaseModel

from spanwise.batch.requests import SETTINGS, is_openai_batch, is_own_column, request_of
from spanwise.batch.rows import Row, row_of
from spanwise.config import SamplingParams
from spanwise.engine.events import ModelInfo
from spanwise.findings import refusal, unknown

_LENGTH_NAMES = {"max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict"}  # of one setting


def checked_settings(settings: Mapping[str, Any], model: ModelInfo) -> dict[str, Any]:
    """Raises for a setting that would fail every row."""
    plain = _as_json(settings)
    for name, value in plain.items():
        if name not in SETTINGS:
            raise unknown("setting", name, SETTINGS)
        if is_own_column(name, value):
            raise refusal("usage", f"{name} can't be {settings[name]!r:.80}.", "give it as a request's JSON has it")
    defaults, for_rows = split_settings(plain)
    request_of(for_rows | {"prompt": ""}, model).sampling_params(defaults)
    return plain


def split_settings(settings: Mapping[str, Any]) -> tuple[SamplingParams, dict[str, Any]]:
    """The defaults for sampling, and what rows are filled in with. Like its flag, `temperature` has a wider range."""
    for_rows = dict(settings)
    return SamplingParams(temperature=for_rows.pop("temperature", None)), for_rows


def row_from(number: int, value: Any, settings: Mapping[str, Any]) -> Row:
    """`settings` fill in what the row leaves out."""
    if not isinstance(value, str | Mapping):
        return row_of(number, None, f"a row must be a string or a dict, not {type(value).__name__}.")
    try:
        return row_of(
            number, _with_defaults(_as_json({"prompt": value} if isinstance(value, str) else value), settings)
        )
    except (ValueError, RecursionError) as error:
        return row_of(number, None, f"the row can't be written as JSON: {error}.")


def _with_defaults(fields: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    if is_openai_batch(fields):
        return fields | {"body": _with_defaults(fields["body"], defaults)}
    overridden = set(_LENGTH_NAMES if fields.keys() & _LENGTH_NAMES else ())
    match fields.get("messages"):
        case [{"role": "system" | "developer"}, *_]:
            overridden.add("system")
    return {name: value for name, value in defaults.items() if name not in overridden} | fields


def _as_json(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Without the empty ones, which a data frame has as NaN."""
    plain = json.loads(json.dumps(dict(fields), default=_plain, skipkeys=True))
    return {name: value for name, value in plain.items() if not _is_empty(value)}


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _plain(value: Any) -> Any:
    if isinstance(value, Image.Image):
        value.save(file := io.BytesIO(), "TIFF", exif=value.getexif())  # which takes every mode, and loses nothing
        value = file.getvalue()
    if isinstance(value, bytes):
        return f"data:image/*;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, type) and issubclass(value, BaseModel):
        return {"type": "json_schema", "json_schema": {"name": value.__name__, "schema": value.model_json_schema()}}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # of NumPy or PyTorch
        return value.tolist()
    return None if type(value).__name__ in ("NAType", "NaTType") else str(value)  # pandas has those for an empty cell
