"""Finds an MTP head's tensors in a checkpoint's files."""

import re
from typing import Any

from spanwise.checkpoint.headers import Headers, read_headers
from spanwise.checkpoint.mtp.families import Wiring
from spanwise.checkpoint.source import Source

# Tools that drop the head while they quantize put it back in such a file, which the index may not list.
_SIDE_FILE = re.compile(r"[^/]*(mtp|nextn|extra_(tensors|weights))[^/]*\.safetensors", re.IGNORECASE)


def head_headers(source: Source, model: Headers, wiring: Wiring, config: Any) -> Headers | None:
    """The head's tensors among the model's and in side files, with the files that have them. None if there are none."""
    side_files = sorted(filter(_SIDE_FILE.fullmatch, source.filenames - set(model.files)))
    found = [*(read_headers(source, (name,), is_optional=lambda _: True) for name in side_files), model]
    places = {name: (file, each) for each in found for name, file in each.file_of.items()}
    if not any(wiring.is_only_for_head(name, config) for name in places):
        return None
    places = {name: place for name, place in places.items() if wiring.name_in_head(name, config)}
    file_of = {name: file for name, (file, _) in places.items()}
    tensors = {name: headers.tensors[name] for name, (_, headers) in places.items()}
    return Headers(tuple(sorted(set(file_of.values()))), tensors, file_of=file_of)
