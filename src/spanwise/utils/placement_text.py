"""Reads GPUs, memory limits and device maps as they are written in a flag or a config file."""

import re
from pathlib import Path
from typing import Any, Literal

from spanwise.findings import refusal
from spanwise.utils.textfiles import expanded, read_text

NAMED_MAP = r"^(auto|balanced|balanced_low_0|sequential|cpu|cuda(:\d+)?|\d+)$"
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


def parse_gpus(listed: str) -> list[int] | Literal["all"]:
    if listed.strip().lower() == "all":
        return "all"
    try:
        return [int(index.removeprefix("cuda:")) for index in listed.replace(",", " ").split()]
    except ValueError:
        raise refusal("usage", f"--gpus takes indices such as 0,1 or the word all, not {listed!r}.") from None


def parse_limits(text: str) -> str | dict[int | str, int | str]:
    """One size for every GPU, or `0=20GiB,1=8GiB`."""
    if not {"=", ":"} & set(text):
        return text
    pairs = (entry.replace("=", ":").rpartition(":") for entry in text.split(","))
    return {gpu.strip(): size for gpu, _, size in pairs}


def read_device_map(name_or_path: str, folder: Path = Path()) -> Any:
    """A strategy's or a device's name; or a file of JSON, YAML, a printed Python dict or a saved plan."""
    if re.fullmatch(NAMED_MAP, name_or_path):
        return name_or_path
    import yaml

    text = read_text(folder / expanded(name_or_path), "device map")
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
