"""Finds the GGUF file that a model's name means, and the projector that goes with it. Nothing here imports torch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from spanwise.checkpoint.gguf.contents import NOT_MODELS, Contents, kind_of
from spanwise.checkpoint.gguf.filenames import is_gguf, is_quantization, parse_name, part_names, tag_of, with_tag
from spanwise.checkpoint.gguf.header import peek
from spanwise.checkpoint.source import Source, no_such_path
from spanwise.config import NO_PROJECTOR, LoadOptions
from spanwise.findings import Finding, SpanwiseError, closest, refusal
from spanwise.utils.textfiles import expanded
from spanwise.utils.units import format_size


class Choice(NamedTuple):
    name: str  # that means this file, and no other
    size: int  # of all its parts


class NoChoice(SpanwiseError):
    """A name means several files, or none. It lists those that there are, for a caller to add which of them fit."""

    choices: Sequence[Choice] = ()
    problem = ""

    @classmethod
    def of(cls, problem: str, choices: Sequence[Choice], remark: Callable[[int], str] = lambda size: "") -> "NoChoice":
        width = max(len(choice.name) for choice in choices)
        rows = (f"{name:{width}}  {format_size(size):>9}  {remark(size)}".rstrip() for name, size in choices)
        error = cls(Finding("model-missing", "\n".join([problem, *rows]), "name one of these"))
        error.problem, error.choices = problem, choices
        return error


def locate_model(name_or_path: str | os.PathLike[str], options: LoadOptions) -> tuple[Source, LoadOptions]:
    """Where a model's files are. If it is a GGUF file, the options get the name of its first part as `gguf_file`."""
    source, filename, tag = locate_place(name_or_path, options)
    if not (filename or tag) and (given := options.from_pretrained.get("gguf_file")):
        filename = os.fspath(given)
        if source.size(filename) is None and Path(filename).is_file():  # transformers looks there too
            source, filename = source_of_file(Path(filename))
    if not filename and (tag or Contents(source).are_the_weights):
        filename = _choose(source, tag)
    keywords = {name: value for name, value in options.from_pretrained.items() if name != "gguf_file"}
    if filename:
        keywords["gguf_file"] = _checked(source, filename, "model")
    return source, replace(options, from_pretrained=keywords)


def locate_place(name_or_path: str | os.PathLike[str], options: LoadOptions) -> tuple[Source, str | None, str | None]:
    """The folder or the repository of a name, with the file and the tag that the name has, if any."""
    name = os.fspath(name_or_path)
    path = expanded(name)
    if name and path.is_dir():
        return Source.locate(name, options.hub), None, None
    if _is_gguf_file(path):
        return *source_of_file(path), None
    place, tag, filename, revision = parse_name(name)
    if is_gguf(place) and not tag and ("/" not in place or expanded(place).parent.is_dir()):
        raise no_such_path(name)
    source = Source.locate(place, options.hub | ({"revision": revision} if revision else {}), name)
    if filename and source.folder:
        raise no_such_path(name)
    return source, filename, tag


def source_of_file(path: Path) -> tuple[Source, str]:
    folder, filename = folder_of_file(path)
    return Source(str(folder), str(folder), {}), filename


def folder_of_file(path: Path) -> tuple[Path, str]:
    """With the file's name in it. A folder that is named after a quantization counts as a part of the one above."""
    if path.is_symlink() and len(part_names(path.readlink().name)) > len(part_names(path.name)):
        path = path.parent / path.readlink()  # the other parts are beside the link's target
    if is_quantization(folder := path.absolute().parent.name):
        return path.absolute().parents[1], f"{folder}/{path.name}"
    return path.parent if path.parent.name else path.absolute().parent, path.name


def find_projector(source: Source, filename: str, options: LoadOptions) -> tuple[Source, str] | None:
    """The `mmproj` file that a model sees pictures with: the one that the options name, or else the one beside it."""
    if options.mmproj is None:
        found = None if options.images == 0 else Contents(source).projector_of(filename)
        return (source, found) if found else None
    if (given := os.fspath(options.mmproj)) == NO_PROJECTOR:
        return None
    if expanded(given).is_file():
        source, given = source_of_file(expanded(given))
    elif source.size(given) is None:
        projectors = Contents(source).projectors
        if len(tagged := with_tag(projectors, given)) != 1:
            fix = f"give a projector's path, or one of: {', '.join([*(tagged or projectors), NO_PROJECTOR])}"
            raise refusal("model-missing", f"--mmproj {given} is no file, nor one projector of {source.name}.", fix)
        [given] = tagged
    return source, _checked(source, given, "mmproj")


def _is_gguf_file(path: Path) -> bool:
    """A blob of Ollama's has no suffix. A link whose target is gone counts, so that it is reported as that."""
    if is_gguf(path.name):
        return path.is_symlink() or any((path.parent / part).is_file() for part in part_names(path.name))
    return path.is_file() and bool(peek(*source_of_file(path)))


def _checked(source: Source, filename: str, kind: str) -> str:
    """The name of the file's first part, if it is of that kind. Reading its header finds what else is wrong."""
    parts = part_names(filename)
    is_adapter = "adapter_config.json" in source.filenames  # then `gguf_file` may name a file of its base model
    if not (source.folder or is_adapter or any(part in source.filenames for part in parts)):
        raise _absent(source, filename, Contents(source).files)
    if not (general := peek(source, parts[0])) or (found := kind_of(parts[0], general)) == kind:
        return parts[0]
    if kind == "mmproj":
        raise refusal("usage", f"{filename} is not a projector.", "give --mmproj a file that is named mmproj")
    if others := Contents(source).models:
        raise _no_choice(f"{filename} is {NOT_MODELS[found]}, not a model. {source.name} has these:", source, others)
    fix = "download the model's own file too, and name that"
    raise refusal("model-missing", f"{filename} is {NOT_MODELS[found]}, not a model, and {source.name} has none.", fix)


def _choose(source: Source, tag: str | None) -> str:
    models = Contents(source).models
    if len(found := with_tag(models, tag) if tag else models) == 1:
        return found[0]
    if found:
        raise _no_choice(f"{source.name} has {len(found)} GGUF files{f' for {tag}' * bool(tag)}:", source, found)
    if tag:
        raise _absent(source, tag, [*map(tag_of, models)])
    return Contents(source).files[0]  # which is then refused as what it is


def _absent(source: Source, wanted: str, spellings: Sequence[str]) -> SpanwiseError:
    if source.repository and source.repository.is_offline:
        return source.repository.not_cached(wanted)
    if not (models := Contents(source).models):
        return refusal("model-missing", f"{source.name} has no GGUF file of a model, so no {wanted}.", "check the name")
    hint = f" Did you mean {near}?" if (near := closest(wanted, spellings)) else ""
    return _no_choice(f"{source.name} has no {wanted}.{hint} It has these:", source, models)


def _no_choice(problem: str, source: Source, listed: Sequence[str]) -> NoChoice:
    models, place = Contents(source).models, source.name.rstrip("/")

    def name(filename: str) -> str:
        has_own_tag = source.repository and with_tag(models, tag_of(filename)) == [filename]
        return f"{place}:{tag_of(filename)}" if has_own_tag else f"{place}/{filename}"

    choices = [Choice(name(file), sum(source.size(part) or 0 for part in part_names(file))) for file in listed]
    return NoChoice.of(problem, sorted(choices, key=lambda choice: choice.size))
