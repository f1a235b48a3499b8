"""Reads a device map as people write them: JSON, YAML, a printed Python dict, or a saved plan."""

import re
from typing import Any

from spanwise.findings import refusal
from spanwise.utils.textfiles import read_text

_NAMED = re.compile(r"auto|balanced|balanced_low_0|sequential|cpu|cuda(:\d+)?|\d+")
_SPELLINGS = {
    r"(?m)^```.*$": "",
    r"^\s*[\w.]+\s*=\s*": "",  # device_map = {...}
    r"\bOrderedDict\((\{.*\})\)": r"\1",
    r"(?:torch\.)?device\(type=.cuda., index=(\d+)\)": r"\1",
    r"(?:torch\.)?device\((?:type=)?([^()]*)\)": r"\1",
    r"(?m)(^|\s)//.*$": "",
    r"[\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}]": '"',
    r"[\t\N{NO-BREAK SPACE}]": " ",
}


def read_device_map(name_or_path: str) -> Any:
    if _NAMED.fullmatch(name_or_path):
        return name_or_path
    import yaml

    text = read_text(name_or_path, "device map")
    for spelling, plain in _SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    try:
        content = yaml.safe_load(text)  # YAML takes JSON too, with single quotes, comments and trailing commas
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise refusal(
            "device-map", f"{name_or_path} can't be read{where}: {getattr(error, 'problem', error)}."
        ) from error
    if isinstance(content, dict):
        content = content.get("device_map", content)
    if not isinstance(content, dict) or not content:
        fix = 'write modules and their GPUs: {"model.embed_tokens": 0, "model.layers.0": 1, ...}'
        raise refusal("device-map", f"{name_or_path} is not a device map.", fix)
    return content
