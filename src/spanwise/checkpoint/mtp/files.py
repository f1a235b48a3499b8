"""Finds an MTP head's tensors in a checkpoint's safetensors files."""

import re

from spanwise.checkpoint.headers import Headers, read_headers
from spanwise.checkpoint.mtp.families import Wiring
from spanwise.checkpoint.source import Source

# Tools that drop the head while they quantize put it back in such a file, which the index may not list.
_SIDE_FILE = re.compile(r"[^/]*(mtp|nextn|extra_(tensors|weights))[^/]*\.safetensors", re.IGNORECASE)
_COPIES = (".embed_tokens.", ".shared_head.head.")  # of the model's embedding and output layer, which the head shares


def head_headers(source: Source, model: Headers, wiring: Wiring, layers: int) -> Headers | None:
    """The head's tensors, with the files that have them. None if there are none. `layers` counts the model's.

    They are among the files that the index lists, or else in a side file. A file that can't be read is passed over.
    """

    def read(filename: str) -> Headers:
        return read_headers(source, (filename,), is_optional=lambda name: True)

    def has_head(headers: Headers) -> bool:
        return any(wiring.is_only_for_head(name, layers) for name in headers.tensors)

    found = [model, *map(read, model.optional_files)]
    if not any(map(has_head, found)):
        side_files = sorted(filter(_SIDE_FILE.fullmatch, source.filenames - {*model.files, *model.optional_files}))
        if not (side := next(filter(has_head, map(read, side_files)), None)):
            return None
        found.append(side)
    holders = {
        name: headers
        for headers in found
        for name in headers.tensors
        if wiring.name_in_head(name, layers) and not any(copy in name for copy in _COPIES)
    }
    tensors = {name: headers.tensors[name] for name, headers in holders.items()}
    file_of = {name: headers.file_of[name] for name, headers in holders.items()}
    return Headers(tuple(sorted({*file_of.values()})), tensors, file_of=file_of) if tensors else None
