"""Reads a table as spreadsheets save it: with commas, semicolons or tabs, and perhaps a title above the header."""

import csv
import io
import json
import re
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from spanwise.batch.media import is_media_name
from spanwise.batch.requests import ROW_FIELDS
from spanwise.findings import refusal

_DELIMITERS = ",;\t|"
_MAX_ROWS_ABOVE_HEADER, _HEAD = 30, 4096  # the header is within so many rows and characters
_MAX_CELL = 2**31 - 1  # a cell may hold a picture as a data URL
_PROMPT_COLUMNS = {"prompt", "messages"}
# A row's digest is made from the converted cells, so another column here would keep earlier outputs from resuming.
# The cells of further settings are read in `requests.py`.
_JSON_COLUMNS = {"messages", "images", "stop", "logit_bias", "chat_template_kwargs"}
_JSON_COLUMNS |= {"tools", "tool_choice", "response_format"}
_INTEGER_COLUMNS = {"max_tokens", "max_completion_tokens", "n", "top_logprobs"}
_INTEGER_COLUMNS |= {"max_new_tokens", "top_k", "seed", "logprobs"}
_FLOAT_COLUMNS = {"temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}


def read_table(text: str, path: str) -> list[tuple[dict[str, Any], str]]:
    """Each row's cells by column, with what is wrong with the row, if anything. Empty ones are left out."""
    csv.field_size_limit(_MAX_CELL)
    header, records = _split(text, path)
    if repeated := [name for name in header if (name in ROW_FIELDS or is_media_name(name)) and header.count(name) > 1]:
        raise refusal("usage", f"{path} has more than one column called {repeated[0]}.")
    return [_fields(header, record) for record in records if any(map(str.strip, record))]


def _split(text: str, path: str) -> tuple[list[str], list[list[str]]]:
    """The header and the records below it, by the delimiter that gives the most columns and the fewest stray cells."""
    readings, errors = [], []
    for delimiter in _DELIMITERS:
        # A space after the delimiter is part of the cell, unless the header has one too.
        spaced = f"{delimiter} " in next(iter(re.findall(r"(?im)^.*(?:prompt|messages).*", text[:_HEAD])), "")
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        records: list[list[str]] = []
        problem = ""
        try:
            records.extend(reader)
        except csv.Error as error:
            problem = f"line {reader.line_num}: {error}"
        if (at := _header_index(records[:_MAX_ROWS_ABOVE_HEADER])) is not None and problem:
            errors.append((len(records[at]), problem))
        elif at is not None:
            readings.append((list(map(_column_name, records[at])), records[at + 1 :]))
    if errors and max(errors)[0] > max((len(header) for header, _ in readings), default=0):
        raise refusal("usage", f"{path} is not a valid table, at {max(errors)[1]}.", "check the quotes up to there")
    if not readings:
        fix = "give JSON Lines, a JSON array, or a table with a header such as id,prompt"
        raise refusal("usage", f"{path} has no column called prompt or messages.", fix)
    return max(readings, key=lambda each: (len(each[0]), -sum(len(record) > len(each[0]) for record in each[1])))


def _header_index(records: list[list[str]]) -> int | None:
    """The fullest record that names a prompt column. One right below another as full is data, not under a title."""
    filled = [sum(bool(cell.strip()) for cell in record) for record in records]
    candidates = [
        at
        for at, record in enumerate(records)
        if _PROMPT_COLUMNS.intersection(map(_column_name, record)) and not (at and filled[at - 1] >= max(filled[at], 2))
    ]
    return max(candidates, key=filled.__getitem__, default=None)


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _fields(header: list[str], record: list[str]) -> tuple[dict[str, Any], str]:
    cells = {
        name: cell
        for name, cell in zip_longest(header, record, fillvalue="")
        if name and (cell.strip() or (cell and name == "stop"))
    }
    if any(map(str.strip, record[len(header) :])):
        return cells, f"the row has {len(record)} cells, and the header {len(header)}. Is a text missing its quotes?"
    try:
        return {name: _value(name, cell) for name, cell in cells.items()}, ""
    except ValueError as error:
        return cells, str(error)


def _value(column: str, cell: str) -> Any:
    """A cell as a JSON row would have it. What can't be converted stays text, for the request's checks to name."""
    plain = cell.strip()
    with suppress(ValueError, RecursionError):
        if column in _JSON_COLUMNS and plain.startswith(("[", "{")):
            return json.loads(plain)
    if column in ("thinking", "enable_thinking", "logprobs") and plain.lower() in ("true", "false"):
        return plain.lower() == "true"
    if column in _INTEGER_COLUMNS and re.fullmatch(r"\d{1,3}[.,]000", plain):
        raise ValueError(f"{column}: {plain} could be a decimal or have a thousands separator. Write it without one.")
    if column in _INTEGER_COLUMNS and re.fullmatch(r"[1-9]\d{0,2}([.,'\s]\d{3})+", plain):
        return int(re.sub(r"\D", "", plain))
    if column in _INTEGER_COLUMNS and (whole := re.fullmatch(r"([-+]?\d+)(?:[.,]0+)?", plain)):
        return int(whole[1])
    if column in _FLOAT_COLUMNS and re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", plain):
        return float(plain.replace(",", "."))
    return cell if column in ("prompt", "system", "stop") else plain
