"""Reads the rows of an input file: JSON Lines, a JSON array, or a spreadsheet's table."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanwise.batch.tables import read_table
from spanwise.findings import refusal
from spanwise.utils.textfiles import decode, read_bytes


@dataclass(frozen=True)
class Row:
    line: int  # in JSON Lines its line, and in an array or a table its position, from 1
    digest: str  # of its content, by which a rerun knows that it is the same row
    fields: Any = None
    problem: str = ""  # why it couldn't be parsed

    @property
    def identifiers(self) -> dict[str, Any]:
        """What its result repeats, so that the user can match the two."""
        fields = self.fields if isinstance(self.fields, dict) else {}
        custom = {"custom_id": fields["custom_id"]} if "custom_id" in fields else {}
        return {"id": fields.get("id", fields.get("custom_id")), **custom}


def read_rows(path: str, encoding: str | None = None) -> list[Row]:
    text = decode(read_bytes(path, "input"), path, encoding, has_flag=True)
    suffix, opening = Path(path).suffix.lower(), text.lstrip()[:1]
    if opening not in ("{" if suffix in (".csv", ".tsv") else "{[") and suffix not in (".jsonl", ".ndjson", ".json"):
        rows = [row_of(number, *parsed) for number, parsed in enumerate(read_table(text, path), 1)]
    elif opening == "[":
        rows = [row_of(number, item) for number, item in enumerate(_json_array(text, path), 1)]
    else:
        lines = [line.strip() for line in text.split("\n")]
        if next(filter(None, lines), "") == "{":
            raise refusal("usage", f"{path} is not JSON Lines.", "write one JSON object on each line, or an array")
        rows = [_json_line(number, line) for number, line in enumerate(lines, 1) if line]
    if not rows:
        raise refusal("usage", f"{path} has no rows.")
    return rows


def _json_array(text: str, path: str) -> list[Any]:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refusal("usage", f"{path} is not a valid JSON array: {error}.") from error


def _json_line(number: int, line: str) -> Row:
    try:
        return Row(number, _digest(line), json.loads(line))
    except (ValueError, RecursionError) as error:
        return Row(number, _digest(line), problem=f"the row is not valid JSON: {error}.")


def row_of(number: int, fields: Any, problem: str = "") -> Row:
    return Row(number, _digest(json.dumps(fields, sort_keys=True)), fields, problem)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:12]
