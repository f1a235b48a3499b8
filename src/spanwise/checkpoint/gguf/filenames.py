"""What the names of GGUF files say: their parts, their quantization, their model. No file is opened here."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)  # as llama-gguf-split names them
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])((ud|i1)-)?([it]?q\d(_[a-z0-9]{1,3})*|(bf|fp?)(16|32)|(mx|nv)fp4(_moe)?)(?![a-z0-9])", re.IGNORECASE
)
_TAGGED = re.compile(r"(?P<place>..+):(?P<tag>[^:/\\]+)")  # one letter before the colon is a drive
_ON_HUB = re.compile(
    r"((https?://)?(hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/[\w.-]+)"
    r"(/((blob|resolve)/(?P<revision>[^/]+)/)?(?P<file>.+\.gguf)(\?.*)?)?",
    re.IGNORECASE,
)


class ModelName(NamedTuple):
    place: str  # a path, or a repository on the Hub
    tag: str | None = None
    file: str | None = None  # in that repository
    revision: str | None = None


def parse_name(name: str) -> ModelName:
    """Take apart `place:Q4_K_M` or `org/repo/file.gguf`. A repository may be written as Ollama or a browser has it."""
    place, tag = tagged.group("place", "tag") if (tagged := _TAGGED.fullmatch(name)) else (name, None)
    tag = None if tag == "latest" else tag  # Ollama's word for no tag
    if on_hub := _ON_HUB.fullmatch(place):
        return ModelName(on_hub["repository"], tag, on_hub["file"] and unquote(on_hub["file"]), on_hub["revision"])
    return ModelName(place, tag)


def is_gguf(filename: str) -> bool:
    """Hidden files aren't: macOS leaves a `._model.gguf` beside what it copies."""
    return filename.lower().endswith(".gguf") and not PurePosixPath(filename).name.startswith(".")


def part_names(filename: str) -> tuple[str, ...]:
    """All the parts of a file, given the name of any."""
    if not (part := _PART.search(filename)) or not 0 < int(part[1]) <= int(part[2]):
        return (filename,)
    return tuple(_PART.sub(f"-{number:05}-of-{part[2]}", filename) for number in range(1, int(part[2]) + 1))


def whole_files(filenames: Iterable[str]) -> list[str]:
    """The GGUF files among these, each by the name of its first part."""
    return sorted({part_names(name)[0] for name in filenames if is_gguf(name)})


def stem_of(filename: str) -> str:
    """Without its folder, its part's number and its suffix."""
    name = _PART.sub("", PurePosixPath(filename).name)
    return name[: -len(".gguf")] if is_gguf(name) else name


def is_quantization(name: str) -> bool:
    return bool(_QUANTIZATION.fullmatch(name))


def tag_of(filename: str) -> str:
    """Its quantization, such as Q4_K_M or UD-Q4_K_XL, by its name or else by its folder's. Failing that, its stem."""
    found = [each[0] for each in _QUANTIZATION.finditer(_PART.sub("", filename))]
    return found[-1].upper() if found else stem_of(filename)


def model_of(filename: str) -> str:
    """What the name has in common with the model's other quantizations and its projector. Empty for `mmproj-F16`."""
    words = re.findall(r"[^\W_]+", _QUANTIZATION.sub("", stem_of(filename)).lower())
    return "".join(word for word in words if word not in ("mmproj", "model", "ggml"))


def with_tag(filenames: Sequence[str], tag: str) -> list[str]:
    """Those that a tag means, in any case: by their whole name, or by their quantization, or else by a word.

    So Q4_K_XL means UD-Q4_K_XL unless there is a plain one, but Q4_K doesn't mean Q4_K_M, nor F16 BF16.
    """
    wanted, word = stem_of(tag).lower(), re.compile(rf"(^|[-./_ ]){re.escape(tag)}[-./ ]", re.IGNORECASE)
    return (
        [name for name in filenames if stem_of(name).lower() == wanted]
        or [name for name in filenames if tag_of(name).lower() == wanted]
        or [name for name in filenames if word.search(_PART.sub("", name))]
    )


def kind_by_name(filename: str) -> str:
    """A guess at the header's `general.type`. A model that was quantized with an importance matrix may say so."""
    stem = stem_of(filename).lower()
    if "mmproj" in stem:
        return "mmproj"
    return (
        "imatrix" if stem.startswith("imatrix") or ("imatrix" in stem and not _QUANTIZATION.search(stem)) else "model"
    )


def is_draft_head(filename: str) -> bool:
    """llama.cpp keeps these beside a model, for speculative decoding. They can't run alone."""
    return stem_of(filename).lower().startswith(("mtp-", "eagle3-", "dflash-", "dspark-"))
