"""The GGUF files in a folder, as a server lists them. It imports numpy, so a server that has none does without it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from spanwise.checkpoint.gguf.contents import Contents
from spanwise.checkpoint.gguf.filenames import is_quantization, part_names, tag_of
from spanwise.checkpoint.gguf.header import peek, read_header
from spanwise.checkpoint.gguf.naming import find_projector, folder_of_file, locate_model, source_of_file
from spanwise.checkpoint.source import Source
from spanwise.config import LoadOptions
from spanwise.findings import SpanwiseError


class GgufFile(NamedTuple):
    path: Path  # of its first part
    files: tuple[Path, ...]  # its parts, and its projector's
    architecture: str | None
    has_projector: bool


def files_in(folder: Path, with_subfolders: bool) -> Iterator[GgufFile]:
    """The models. A subfolder that is named after a quantization always counts as a part of the folder."""
    contents_of = cache(lambda path: Contents(Source(str(path), str(path), {})))
    for name in contents_of(folder).models:
        if with_subfolders or "/" not in name or is_quantization(name.partition("/")[0]):
            home, filename = folder_of_file(folder / name)
            source, projector = contents_of(home).source, contents_of(home).projector_of(filename)
            file = _describe(source, filename, (source, projector) if projector else None)
            yield file._replace(path=folder / name)


def file_named(model: str, options: LoadOptions) -> GgufFile | None:
    """The one that a local model's name means, if any."""
    with suppress(SpanwiseError):  # planning says what is wrong with it
        source, options = locate_model(model, options)
        if filename := options.from_pretrained.get("gguf_file"):
            return _describe(source, filename, find_projector(source, filename, options))
    return None


def name_in_older_cache(path: Path) -> str | None:
    """llama.cpp once kept a download as owner_repository_file.gguf, beside manifest=owner=repository=tag.json."""
    for manifest in sorted(path.parent.glob("manifest=*=*=*.json"), reverse=True):  # "a=b_c" before "a=b"
        _, owner, repository, *_ = manifest.name.split("=")
        if path.name.startswith(prefix := f"{owner}_{repository}_"):
            return f"{owner}/{repository}:{tag_of(path.name.removeprefix(prefix))}"
    return None


def damage_of(path: Path) -> str | None:
    source, filename = source_of_file(path)
    try:
        read_header(Source("its folder", source.location, {}), filename)  # a client isn't told of paths
    except SpanwiseError as error:
        return error.findings[0].message.replace(source.location, ".")
    return None


def _describe(source: Source, filename: str, projector: tuple[Source, str] | None) -> GgufFile:
    found = [(source, filename), *filter(None, [projector])]
    files = tuple(Path(within.location, part) for within, name in found for part in part_names(name))
    architecture = peek(source, filename).get("general.architecture")
    return GgufFile(files[0], files, architecture and str(architecture), projector is not None)
